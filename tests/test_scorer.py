import math

import pytest
import tokenizers
import torch
import transformers
from conftest import STORIES, probed, write
from torch import tensor

from support.weights import scorer

CPU = torch.device("cpu")
SIZES = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES["initializer_range"] = 0.5


def stored(model):
    """A folder with the model, and a tokenizer of letters that puts id 0 first."""
    letters = {letter: i for i, letter in enumerate("^abcdefghijk")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="^ $A", special_tokens=[("^", 0)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("model")
    model.save_pretrained("model")
    return "model"


@pytest.mark.parametrize(
    "kind, options",
    [("granite", {"logits_scaling": 8.0, "intermediate_size": 16}), ("bloom", {})],
)
def test_a_score_is_the_models_own_loss_with_its_own_special_tokens(kind, options):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    judge, ids = scorer.Scorer(stored(model), CPU), torch.tensor([[0, 2, 1, 4, 7, 5]])
    ours = judge.surprise(torch.tensor([judge.encode("badge")])).mean()
    assert ours.item() == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_scorer_that_sees_ahead_is_refused():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    with pytest.raises(ValueError, match="sees the token it predicts"):
        scorer.Scorer(stored(model), CPU)


def test_a_judge_without_a_trained_head_is_refused():
    model = transformers.BertModel(transformers.BertConfig(**SIZES))
    with pytest.raises(ValueError, match="lacks the weight classifier"):
        scorer.classifier(stored(model), CPU)


@pytest.mark.hub
def test_gen_ppl_is_that_of_an_unpadded_loop():
    judge = scorer.Scorer("distilbert/distilgpt2", CPU)
    texts = ["Yes!", "One<|endoftext|>Two and three", "Wow! ! !", STORIES[0][:200], "a b c"]
    encoded = [tensor(judge.encode(text)) for text in texts]
    nats = sum(
        judge.model(ids[None], labels=ids[None]).loss.item() * (len(ids) - 1) for ids in encoded
    )
    write("a.jsonl", [{"text": text} for text in texts])
    (row,) = probed(f"score --texts=a.jsonl --scorer={judge.name}")
    assert row["gen_ppl"] == pytest.approx(math.exp(nats / (sum(map(len, encoded)) - 5)), rel=1e-4)
