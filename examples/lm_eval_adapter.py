"""nanoDLM in lm-evaluation-harness, after `pip install lm_eval`. It takes that tool's own flags:

    python examples/lm_eval_adapter.py --model nanodlm --model_args ckpt=demo-tales --tasks piqa

For diffusion, a log-likelihood is an estimate of a lower bound, from `draws` draws of noise, and
"greedy decoding" is the model's default sampler at temperature 0. The harness asks of every
continuation whether greedy decoding writes it, which costs one sample for each context. The
accuracy of a multiple-choice task does not use the answer, so check_greedy=False can skip it.
"""

import functools
import sys
from pathlib import Path

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout

from nanodlm.support.text import data

import nanodlm

GENERATION_ARGUMENTS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}


@register_model("nanodlm")
class NanoDLM(TemplateLM):
    """TemplateLM splits each request into the tokens of its context and of its continuation."""

    def __init__(
        self,
        ckpt: str,
        draws: int = 32,
        seed: int = 0,
        check_greedy: bool = True,
        device: str = "auto",
        precision: str = "auto",
        batch_size: object = None,  # the harness always passes these two, and they change no result
        max_batch_size: object = None,
    ) -> None:
        super().__init__()
        self.model = nanodlm.load(ckpt, device, precision)
        if self.model.config.source_column:
            raise ValueError(f"{ckpt} was trained on pairs: score it with `probe.py task`")
        self._device = self.model.device
        self.draws = int(draws)
        self.seed = int(seed)
        self.check_greedy = check_greedy
        self.rows_sampled = 0
        self.last_row = functools.lru_cache(64)(self.last_row)  # a question's choices share one

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.eos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return data.encode_as_file(self.model.tokenizer, string)

    def _loglikelihood_tokens(self, requests: list, disable_tqdm: bool = False) -> list:
        """Return each continuation's log-probability, and whether greedy decoding writes it."""
        results = []
        for texts, context, continuation in tqdm(requests, "scoring", disable=disable_tqdm or None):
            if context == [self.eot_token_id]:  # an empty context; each row starts with that token
                context = []
            (nats,) = self.model.nll([continuation], self.draws, self.seed, contexts=[context])
            is_greedy = self.check_greedy and self.is_greedy(context, continuation)
            results.append((-float(nats), is_greedy))
            self.cache_hook.add_partial("loglikelihood", texts, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list, disable_tqdm: bool = False) -> list[float]:
        """Return the log-probability of each whole text."""
        texts = [request.args[0] for request in requests]
        return [-float(nats) for nats in self.model.nll(texts, self.draws, self.seed, contexts="")]

    def next_tokens(self, context: list[int], count: int, **flags: float) -> list[int]:
        """Write the next `count` tokens, or as many as fit after half a row of context."""
        span = self.model.config.length - 2
        count = min(count, span - min(len(context), span // 2))
        prompt = context[max(0, len(context) + count - span) :]

        if self.model.SCORES and flags["temperature"] == 0:  # SEDD has no temperature
            flags = {"greedy_steps": self.model.default_steps() // 4}
        seed = self.seed
        if flags.get("temperature"):  # the harness repeats a request to get different samples
            self.rows_sampled += 1
            seed = self.seed * 2**32 + self.rows_sampled
        return self.last_row(tuple(prompt), seed, **flags)[1 + len(prompt) :][:count]

    def last_row(self, prompt: tuple[int, ...], seed: int, **flags: float) -> list[int]:
        # The -1 asks for a token, so that even an empty context is read as a prompt.
        *_, last = self.model.states(prompt=[[*prompt, -1]], seed=seed, **flags)
        return last[0].tolist()

    def is_greedy(self, context: list[int], continuation: list[int]) -> bool:
        """Decode greedily for as long as that gives the continuation."""
        while continuation:
            written = self.next_tokens(context, len(continuation), temperature=0)
            if written != continuation[: len(written)]:
                return False
            context = context + written
            continuation = continuation[len(written) :]
        return True

    def generate_until(self, requests: list, disable_tqdm: bool = False) -> list[str]:
        bar = tqdm(requests, "writing", disable=disable_tqdm or None)
        return [self.continuation(*request.args) for request in bar]

    def continuation(self, context: str, arguments: dict) -> str:
        """Continue a text until a stop string, the end of text, or the most tokens allowed."""
        if arguments.get("do_sample"):
            arguments = {"temperature": 1.0} | arguments
        arguments = normalize_gen_kwargs(arguments)
        if arguments.get("num_beams") == 1:  # that is no beam search
            del arguments["num_beams"]
        unknown = arguments.keys() - GENERATION_ARGUMENTS
        if unknown:
            raise ValueError(f"nanodlm cannot generate with {min(unknown)}: drop that argument")
        flags = {"temperature": arguments.get("temperature", 0), "top_p": arguments.get("top_p", 1)}
        stops = [stop for stop in arguments["until"] if stop] + ["<|endoftext|>"]

        # A word's token holds the space before it, so let the model write a final space itself.
        tokenizer = self.model.tokenizer
        stripped = context.rstrip(" ") if tokenizer.glued else context
        before = self.tok_encode(stripped)
        written: list[int] = []
        text = ""
        while len(written) < arguments["max_gen_toks"] and not any(stop in text for stop in stops):
            wanted = arguments["max_gen_toks"] - len(written)
            written += self.next_tokens(before + written, wanted, **flags)
            text = tokenizer.decode(written, opening=not before)
            text = text.removeprefix(context.removeprefix(stripped))
        return min((text.split(stop)[0] for stop in stops), key=len)


if __name__ == "__main__":
    if not any(word.startswith("--device") for word in sys.argv):
        sys.argv.append("--device=auto")  # the harness would assume cuda:0
    cli_evaluate()
