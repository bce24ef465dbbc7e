"""Writes `release-0.1.0/`: what that release saved in format 1, and what it computed from it.

Run it with peft_kernels at 77a303d on the path. Later code would prove nothing about the release's files.
"""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import safetensors
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import peft_kernels as pk
from peft_kernels.backends import tiles, tuning
from peft_kernels.cli import main as command
from peft_kernels.cli.progress import Display
from peft_kernels.ops.lora_linear.api import route_key
from peft_kernels.ops.prefix_attention import vendor

ROOT = Path(__file__).resolve().parent / "release-0.1.0"
WORDS = ["<s>", "<pad>", "</s>", "<unk>", "red", "blue", "sky", "sun", "warm", "cold", "##set", "##line", ":"]
ROWS = "text,label\nred sun,warm\nblue sky,cold\nred sunset sky,warm\nblue skyline,cold\n"
TEXT = {"vocab_size": len(WORDS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
SIZES = TEXT | {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 4, "max_position_embeddings": 16}
BASES = {
    "bert": (hf.BertForSequenceClassification, hf.BertConfig(**SIZES, num_hidden_layers=2)),
    "llama": (hf.LlamaForCausalLM, hf.LlamaConfig(**SIZES, num_hidden_layers=2, num_key_value_heads=1)),
    "t5": (
        hf.T5ForConditionalGeneration,
        hf.T5Config(**TEXT, d_model=8, d_kv=4, d_ff=4, num_heads=2, num_layers=1, decoder_start_token_id=1),
    ),
}
METHODS = {
    "mixed": (
        pk.Prefix(2, 3), pk.LoRA(2, "learned", layers=0), pk.ParallelAdapter(2, "learned"),
        pk.SequentialAdapter(2, "attention"), pk.Prompt(2),
    ),
    "rest": (pk.Prefix(2, None), pk.Pfeiffer(2), pk.MultiHeadAdapter(2), pk.BitFit(layers=0)),
    "lora": (pk.LoRA(2),),  # alone, it goes into peft's files
}  # fmt: skip
GRIDS = {
    "bert": pk.HyperGrid("LG", 2, 2),
    "llama": pk.HyperGrid("GL", 2, 2, tasks=2, train_backbone=False),
    "t5": pk.HyperGrid("L2", 2, 2, train_backbone=False),
}
RUNS = {
    "classes": "--model bert --method mam:prefix_length=2,rank=2 --train train.csv",
    "tasks": "--model t5 --task seq2seq --method lora:rank=2 --train red=train.csv --train blue=train.csv",
}


@torch.no_grad()
def stirred(model):
    """A new method changes nothing, and so would hide a tensor that is not read."""
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return model


def tokenizer():
    own = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: i for i, w in enumerate(WORDS)}, unk_token="<unk>"))
    own.pre_tokenizer, own.decoder = tokenizers.pre_tokenizers.BertPreTokenizer(), tokenizers.decoders.WordPiece()
    own.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=own, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def base(family):
    return BASES[family][0].from_pretrained(family)


@torch.no_grad()
def expect(name, model, word=7, **more):
    """Of the model that was saved, not of one loaded again."""
    ids = torch.tensor([[4, word, 6, 10, 2], [5, 6, 2, 1, 1]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).long(), **more}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :3].clone()
    trainable = [key for key, parameter in model.named_parameters() if parameter.requires_grad]
    facts = {"keys": sorted(model.state_dict()), "trainable": sorted(trainable)}
    tensors = inputs | {"logits": model.eval()(**inputs).logits.contiguous()}
    save_file(tensors, f"expected/{name}.safetensors", {key: json.dumps(value) for key, value in facts.items()})


def adapters():
    for family in BASES:
        for name, methods in (METHODS | {"hypergrid": (GRIDS[family],)}).items():
            model = stirred(pk.adapt(base(family), *methods))
            pk.save(model, f"{family}-{name}")
            by_task = getattr(methods[0], "tasks", None)
            expect(f"{family}-{name}", model, **{"task_ids": torch.tensor([1, 0])} if by_task else {})

    model = base("bert")
    stirred(pk.adapt(model, pk.Prefix(2, None), name="first"))
    stirred(pk.adapt(model, pk.LoRA(2), name="second"))
    model.save_pretrained("bert-two")
    for name in "second", "first":
        expect(f"bert-two-{name}", pk.set_adapter(model, name))

    pk.noisytune(model := base("llama"))
    vectors = {word: torch.randn(3).numpy() for word in (*WORDS[4:10], "sunset", "skyline")}
    assert len(pk.expand_vocab(model, tokenizer(), vectors, blend=True).added) == 2
    pk.save(stirred(pk.adapt(model, pk.LoRA(2))), "llama-prepared")
    expect("llama-prepared", model, word=len(WORDS))


def relative(text):
    """A run records the full paths of its files. Relative ones open from any copy of this folder."""
    return text.replace(f"{ROOT}/", "")


def runs():
    def interrupt(self, done, *_):
        if done == 5:
            raise KeyboardInterrupt

    Path("train.csv").write_text(ROWS)
    for name, flags in RUNS.items():
        flags += " --dtype float32"  # or a GPU would resume it in bfloat16
        line = f"train {flags} --max-steps 8 --save-steps 4 --batch-size 2 --learning-rate 0.05 --out {name}"
        assert command(f"{line}-finished".split()) == 0
        with mock.patch.object(Display, "step", interrupt):
            assert command(f"{line}-unfinished".split()) == 130
        task = " --task-name blue" * (name == "tasks")
        line = f"predict --adapter {name}-finished --input train.csv --out expected/{name}.jsonl{task}"
        assert command(line.split()) == 0
        Path(f"{name}-finished/loss.png").unlink()  # it is large, and nothing reads it
        for path in Path(f"{name}-finished").glob("*.json"):
            path.write_text(relative(path.read_text()))
        with safetensors.safe_open(path := f"{name}-unfinished/checkpoint.safetensors", "pt") as file:
            run = relative(file.metadata()["run"])
        save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path, {"run": run})


def tuned():
    """`tune` needs a GPU for most of these, so the winners are made up. The keys and the writer are the release's."""
    q, rows = torch.empty(1, 1, 512, 64, dtype=torch.bfloat16), torch.empty(512, 8, dtype=torch.bfloat16)
    routes = {vendor.key(q, True): "single", vendor.key(q, False): "vendor", route_key(rows, 16): "single"}
    winners = {tiles.key(kernel, 64, 2): tiles.Tile(16, 32, 2, 1, 16) for kernel in tiles._TABLE}
    os.environ[tuning.VARIABLE] = "tuning.json"
    with mock.patch.object(tuning, "device_name", return_value="Example GPU"):
        tuning.store(torch.device("cpu"), routes, winners)


def main():
    shutil.rmtree(ROOT, ignore_errors=True)
    (ROOT / "expected").mkdir(parents=True)
    os.chdir(ROOT)
    torch.manual_seed(0)
    for family, (cls, config) in BASES.items():
        # Without dropout, a resumed run does not depend on how masks are drawn.
        config.update({key: 0.0 for key, rate in vars(config).items() if "dropout" in key and rate})
        stirred(cls(config)).save_pretrained(family)
        tokenizer().save_pretrained(family)
    adapters()
    runs()
    tuned()


if __name__ == "__main__":
    main()
