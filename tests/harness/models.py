"""Short ways to a tiny BERT or RoBERTa with MAM, for tests that need no other family."""

import transformers

import peft_kernels as pk
from harness import families

FAMILIES = ("bert", "roberta")
MAM = pk.MAM(prefix_length=3, rank=4, scale=2.0, prefix_hidden=8)


def tiny(family="roberta", auto=transformers.AutoModelForSequenceClassification, dropout=0.0, **options):
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    return auto.from_config(families.config(family, **rates | options))


def adapted(*methods, **options):
    return families.stirred(pk.adapt(tiny(**options), *(methods or [MAM])), 0.2)


def batch(lengths=(9, 4, 6), device="cpu"):
    return families.batch("roberta", device, lengths)


def gradients(model, *batches):
    return {name: grad for name, grad in families.results(model, *batches).items() if name != "loss"}
