"""A tiny random model of every family, plain or under peft, with inputs for it."""

import copy
import tempfile

import peft
import pytest
import tokenizers
import torch
import transformers as hf

import peft_kernels as pk
from harness.state import trainable

PAD = 1
_TEXT = {"vocab_size": 50, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2}
_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "num_hidden_layers": 2}
_STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
_BERT = _TEXT | _SIZES | _STILL | {"max_position_embeddings": 40, "num_labels": 3}
_LLAMA = _TEXT | _SIZES | {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_BART = _TEXT | {"d_model": 32, "dropout": 0.0, "init_std": 0.2, "decoder_start_token_id": 2}
_BART |= {
    f"{side}_{k}": n
    for side in ("encoder", "decoder")
    for k, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
_T5 = _TEXT | {
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 4,
    "dropout_rate": 0.0,
    "decoder_start_token_id": PAD,
}

CLASSIFIER = hf.AutoModelForSequenceClassification, "SEQ_CLS"
CAUSAL = hf.AutoModelForCausalLM, "CAUSAL_LM"
SEQ2SEQ = hf.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM"

FAMILIES = {  # the first word is the model type
    "bert": (*CLASSIFIER, _BERT),
    "roberta": (*CLASSIFIER, _BERT),
    "xlm-roberta": (*CLASSIFIER, _BERT),
    "distilbert": (
        *CLASSIFIER,
        _TEXT
        | {"dim": 32, "n_heads": 4, "hidden_dim": 48, "n_layers": 2, "num_labels": 3, "initializer_range": 0.2}
        | dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0),
    ),
    "bart": (*SEQ2SEQ, _BART),
    "mbart": (*SEQ2SEQ, _BART),
    "t5": (*SEQ2SEQ, _T5),
    "t5 gated": (*SEQ2SEQ, _T5 | {"feed_forward_proj": "gated-gelu"}),
    "gpt2": (
        *CAUSAL,
        _TEXT
        | {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_inner": 48, "initializer_range": 0.2}
        | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    ),
    "llama": (*CAUSAL, _LLAMA),
    "mistral": (*CAUSAL, _LLAMA | {"sliding_window": 6}),
    "qwen2": (*CAUSAL, _LLAMA),
    "qwen3": (*CAUSAL, _LLAMA),
    "gemma2": (
        *CAUSAL,
        _LLAMA | _MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8, "attn_implementation": "eager"},
    ),
    "gemma3_text": (*CAUSAL, _LLAMA | _MIXED | {"query_pre_attn_scalar": 8}),
    "vit": (
        hf.AutoModelForImageClassification,
        None,
        _SIZES | _STILL | {"image_size": 12, "patch_size": 4, "num_labels": 3},
    ),
    "whisper": (
        hf.AutoModelForSpeechSeq2Seq,
        None,
        _BART | {"num_mel_bins": 8, "max_source_positions": 10, "suppress_tokens": None, "begin_suppress_tokens": None},
    ),
}
GENERATORS = [name for name, (_, task, _) in FAMILIES.items() if task in ("CAUSAL_LM", "SEQ_2_SEQ_LM")]
PREFIXED = ["bert", "roberta", "xlm-roberta", *GENERATORS]  # peft has prefix tuning for no other


def config(family, like=None, **options):
    return hf.AutoConfig.for_model(family.split()[0], **FAMILIES[like or family][2] | options)


def base(family="llama", like=None, **options):
    auto, _, sizes = FAMILIES[like or family]
    implementation = (sizes | options).get("attn_implementation")
    chosen = {"attn_implementation": implementation} if implementation else {}
    return auto.from_config(config(family, like, **options), **chosen)


def tokenizer():
    """Each number below 50 is the word with that id."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(50)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=str(PAD), eos_token="2")


def quantised(model, dtype, device="cpu", compute=None, bits=4, double=False):
    """The same model through bitsandbytes, with all else in `dtype`."""
    pytest.importorskip("bitsandbytes")
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": compute or dtype}
    four |= {"bnb_4bit_use_double_quant": double}
    heads = {"llm_int8_skip_modules": ["classifier", "lm_head"]}
    options = hf.BitsAndBytesConfig(**heads, **four if bits == 4 else {"load_in_8bit": True})
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, quantization_config=options, dtype=dtype, device_map={"": device})


def stirred(model, by=0.05):
    """With every parameter that trains moved off its start, so that each one matters."""
    with torch.no_grad():
        for parameter in trainable(model).values():
            parameter.add_(torch.randn_like(parameter), alpha=by)
    return model.train()


def lora_config(family="llama", **options):
    defaults = {
        "task_type": FAMILIES[family][1],
        "r": 4,
        "target_modules": "all-linear",
        "fan_in_fan_out": family == "gpt2",
    }
    return peft.LoraConfig(**defaults | options)


def with_lora(family="llama", model=None, **options):
    return stirred(peft.get_peft_model(base(family) if model is None else model, lora_config(family, **options)))


def with_prefix(family="llama", model=None, length=4, **options):
    config = peft.PrefixTuningConfig(task_type=FAMILIES[family][1], num_virtual_tokens=length, **options)
    return peft.get_peft_model(base(family) if model is None else model, config).train()


def twins(model, target):
    """The model, and a fused copy."""
    return model.to(target.device), pk.fuse(copy.deepcopy(model))


def batch(family="llama", device="cpu", lengths=(9, 4, 6), left=False):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(3, 50, mask.shape).masked_fill(~mask, PAD)
    tensors = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    if family == "vit":
        tensors = {"pixel_values": torch.randn(len(lengths), 3, 12, 12)}
    elif family == "whisper":
        tensors = {"input_features": torch.randn(len(lengths), 8, 20), "labels": tensors["labels"]}
    elif FAMILIES[family][1] == "SEQ_2_SEQ_LM":
        tensors["labels"] = torch.randint(3, 50, (len(lengths), 7))
    if family == "vit" or FAMILIES[family][1] == "SEQ_CLS":
        tensors["labels"] = torch.randint(3, (len(lengths),))
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def real(logits, inputs):
    """Without the padded positions, where a fused model has zeros."""
    mask = inputs["labels"] != -100 if "input_features" in inputs else inputs.get("attention_mask")
    return logits[mask.bool()] if logits.dim() == 3 and mask is not None and mask.shape == logits.shape[:2] else logits


def real_logits(model, inputs):
    return real(model.eval()(**inputs).logits, inputs)


def results(model, *batches):
    """The summed loss and its gradients: all forward passes, and then one backward."""
    model.zero_grad()
    loss = sum(model(**inputs).loss for inputs in batches)
    loss.backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in trainable(model).items()}


def assert_alike(ours, plain, share=5e-5):
    """Each tensor within a share of its own size. One that should be zero is held to the others' size."""
    assert list(ours) == list(plain)
    least = max(tensor.abs().max() for name, tensor in plain.items() if name != "loss" and tensor is not None) / 100
    for name, tensor in plain.items():
        allowed = 0 if tensor is None else share * max(tensor.abs().max(), least).item()
        torch.testing.assert_close(
            ours[name], tensor, rtol=0, atol=allowed, msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_same_results(fused, plain, *batches, share=5e-5):
    assert_alike(results(fused, *batches), results(plain, *batches), share)


def ran(target, kernel):
    """How often the first kernel of "lora" or "attention" was launched."""
    return sum(name in (f"{kernel}_forward", f"{kernel}_down") for name in target.launched)
