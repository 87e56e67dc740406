"""nanoDLM in lm-evaluation-harness, after `pip install lm_eval`. It takes that tool's own flags:

    python examples/lm_eval_adapter.py --model nanodlm --model_args ckpt=demo-tales --tasks piqa

For diffusion a log-likelihood is an estimate of a lower bound, from `draws` draws of noise.
"""

import sys
from pathlib import Path

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout

import nanodlm


@register_model("nanodlm")
class NanoDLM(LM):
    def __init__(self, ckpt, draws=32, seed=0, **_):
        super().__init__()
        self.model = nanodlm.load(ckpt)
        self.options = {"draws": int(draws), "seed": int(seed)}

    def loglikelihood(self, requests):
        """Diffusion has no one greedy text, so no continuation is said to be it."""
        pairs = tqdm([request.args for request in requests], "scoring")
        return [(self.log_p(text, context), False) for context, text in pairs]

    def loglikelihood_rolling(self, requests):
        return [self.log_p(request.args[0], "") for request in requests]

    def log_p(self, text, context):
        return -self.model.nll([text], contexts=[context], **self.options)[0]

    def generate_until(self, requests):
        return [self.continuation(*request.args) for request in requests]

    def continuation(self, context, settings):
        """Half a row at a time, after the half that came before."""
        stops = settings.get("until", [])
        stops = [*([stops] if isinstance(stops, str) else stops), "<|endoftext|>"]
        tokenizer = self.model.tokenizer
        half = self.model.config.length // 2 - 2
        most = settings.get("max_gen_toks", 256)
        text = ""
        for seed in range(-(-most // half)):
            prompt = tokenizer.decode(self.model.ids(context + text)[-half:]).rstrip()
            prompt = prompt.replace("<gap", "< gap")
            (sample,) = self.model.sample(prompt=prompt, num_samples=1, seed=seed)
            text += sample.text[len(prompt) :]
            if any(stop in text for stop in stops):
                break
        text = tokenizer.decode(self.model.ids(text)[:most], opening=False)
        return min((text.split(stop)[0] for stop in stops if stop), key=len)


if __name__ == "__main__":
    cli_evaluate()
