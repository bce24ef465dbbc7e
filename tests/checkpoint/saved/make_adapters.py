"""Writes `adapters/`: tiny random models, adapters that the adapters library saved for them, and its own logits.

Run it in an environment with adapters 1.3, which needs transformers 4.57.
"""

import os
import shutil
from pathlib import Path

import adapters
import torch
import transformers as hf
from adapters import BnConfig, DoubleSeqBnConfig, MAMConfig, ParBnConfig, PrefixTuningConfig, SeqBnConfig
from safetensors.torch import save_file

ROOT = Path(__file__).parent / "adapters"
TEXT = {"vocab_size": 12, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "max_position_embeddings": 10}
BERT = TEXT | {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 4, "num_hidden_layers": 2}
BART = TEXT | {"d_model": 8} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 4))
}  # fmt: skip
BASES = {"bert": BERT, "roberta": BERT, "bart": BART}
PREFIX = PrefixTuningConfig(prefix_length=3, bottleneck_size=4)
MAM = MAMConfig(PREFIX, ParBnConfig(reduction_factor=4))
CLASSIFIER, GENERATOR = "AutoModelForSequenceClassification", "AutoModelForSeq2SeqLM"

CASES = {  # the base, the class that loads it, a flexible head's options or None, and the adapter
    "bert-pfeiffer": ("bert", CLASSIFIER, None, SeqBnConfig(reduction_factor={"0": 4, "default": 2})),
    "bert-mam": ("bert", CLASSIFIER, {}, MAM),
    "bert-pooled": ("bert", CLASSIFIER, {"layers": 1, "use_pooler": True}, PREFIX.replace(flat=True, leave_out=[0])),
    "roberta-houlsby": ("roberta", CLASSIFIER, {}, DoubleSeqBnConfig(reduction_factor=4, scaling="learned")),
    "roberta-tagger": (
        "roberta", "AutoModelForTokenClassification", None,
        BnConfig(True, False, 4, "gelu", original_ln_before=True, scaling="channel"),
    ),
    "bart-mam": ("bart", GENERATOR, None, MAM),
    "bart-houlsby": ("bart", CLASSIFIER, {}, DoubleSeqBnConfig(reduction_factor=4, cross_adapter=True, leave_out=[2])),
    "bart-pfeiffer": ("bart", GENERATOR, {}, SeqBnConfig(reduction_factor=4)),
    "bart-prefix": ("bart", GENERATOR, None, PREFIX.replace(encoder_prefix=False, leave_out=[3])),
}  # fmt: skip


def stir(parameters):
    for parameter in parameters:
        parameter.add_(torch.randn_like(parameter), alpha=0.3)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir()
    os.chdir(ROOT)  # the files name their base by the path that it was loaded from
    for family, sizes in BASES.items():
        base = hf.AutoModel.from_config(hf.AutoConfig.for_model(family, num_labels=3, **sizes))
        stir(base.parameters())
        base.save_pretrained(ROOT / family)
    ids = torch.tensor([[0, 5, 7, 9, 4, 2], [0, 8, 3, 2, 1, 1]])
    expected = {"input_ids": ids}
    for name, (family, auto, head, config) in CASES.items():
        loader = getattr(hf, auto) if head is None else adapters.AutoAdapterModel
        model = loader.from_pretrained(family, attn_implementation="eager")
        adapters.init(model)
        model.add_adapter("mine", config)
        if head is not None and auto == GENERATOR:
            model.add_seq2seq_lm_head("mine")
        elif head is not None:
            model.add_classification_head("mine", num_labels=3, **head)
        model.train_adapter("mine")
        table = model.get_input_embeddings().weight
        stir(parameter for parameter in model.parameters() if parameter.requires_grad and parameter is not table)
        expected[name] = model.eval()(input_ids=ids, attention_mask=(ids != 1).long()).logits
        model.save_adapter(str(ROOT / name), "mine", use_safetensors="houlsby" in name)  # it cannot with a prefix
    save_file(expected, ROOT / "logits.safetensors")


if __name__ == "__main__":
    main()
