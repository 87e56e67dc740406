"""Rebuild a model's tokenizer from its settings and its checkpoint."""

from support.flags import Flags
from support.text.tokenizer import BPE, GPT2_VOCAB, Characters, Fitted, Tokenizer
from support.text.tokenizer_json import JsonTokenizer
from support.weights import masked_lm, t5
from support.weights.checkpoint import Checkpoint


def full_tokenizer(settings: Flags, stored: Checkpoint) -> Tokenizer:
    """Return the tokenizer from which --fit_vocab chooses."""
    if stored.backbone:
        return masked_lm.tokenizer_of(stored.backbone)
    return t5.T5() if settings.get("encoder") == "t5" else BPE()


def tokenizer_of(settings: Flags, stored: Checkpoint) -> Tokenizer:
    """Return the tokenizer whose ids the model reads and writes."""
    vocabulary = stored.vocabulary
    if isinstance(vocabulary, str):
        return JsonTokenizer(vocabulary)
    if stored.backbone:
        return masked_lm.tokenizer_of(stored.backbone, vocabulary)
    if settings.get("encoder") == "t5":
        return t5.FittedT5(vocabulary) if vocabulary else t5.T5()
    if not vocabulary:
        return BPE(min(settings["vocab_size"], GPT2_VOCAB))
    return Characters(vocabulary) if settings["tokenizer"] == "chars" else Fitted(vocabulary)
