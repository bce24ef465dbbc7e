"""A model under `fuse` or `adapt`, and one with peft's own layers that has the same LoRA weights at the same paths."""

import zlib

import peft
import torch

import peft_kernels as pk
from harness import families

HOWS = ("fuse", "adapt")
_TARGETS = {"bert": ["query", "key", "value"], "gpt2": ["c_attn"], "t5": ["q", "k", "v"]}
_TARGETS["roberta"] = _TARGETS["bert"]


def lora_weights(model):
    """By the names that `adapt` gives them."""
    found = {}
    for name, parameter in model.named_parameters():
        name = name.replace("lora_A.default.weight", "lora.default.down")
        found[name.replace("lora_B.default.weight", "lora.default.up")] = parameter
    return {name: found[name] for name in sorted(found) if ".lora." in name}


def build(how, family="llama", before=None, after=None, make=None, options=None, **config):
    """`how` is "plain", "fuse" or "adapt". `before` and `after` change the model on either side of our call."""
    torch.manual_seed(0)
    model = make(families.config(family, **config)) if make else families.base(family, **config)
    targets = _TARGETS.get(family, ["q_proj", "k_proj", "v_proj"])
    if how != "adapt":
        lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, fan_in_fan_out=family == "gpt2")
        peft.inject_adapter_in_model(lora, model)
    torch.manual_seed(1)
    if before:
        before(model)
    if how == "adapt":
        pk.adapt(model, pk.LoRA(4, 2.0, targets=targets), **options or {})
    elif how == "fuse":
        pk.fuse(model, **options or {})
    for name, weight in lora_weights(model).items():
        weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    torch.manual_seed(2)
    if after:
        after(model)
    return model.train()


def pair(how, *args, **kwargs):
    return build(how, *args, **kwargs), build("plain", *args, **kwargs)


def step(model, inputs):
    """The loss, the logits of real tokens, and LoRA's gradients."""
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    found = {"loss": output.loss.detach(), "logits": families.real(output.logits, inputs).detach()}
    return found | {name: weight.grad for name, weight in lora_weights(model).items()}


def assert_same_step(ours, plain, inputs):
    expected = step(plain, inputs)
    families.assert_alike(step(ours, inputs), expected)


def was_packed(model):
    return any("ran packed" in line for line in pk.explain(model).last_call)


def traces(model):
    """All that tells a model from one that we never touched."""
    found = {}
    for path, module in model.named_modules():
        hooks = {
            name: len(value) for name, value in vars(module).items() if "hooks" in name and isinstance(value, dict)
        }
        attention = getattr(vars(module).get("config"), "_attn_implementation", None)
        found[path] = type(module), sorted(vars(module)), hooks, attention
    return found
