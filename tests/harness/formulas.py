"""The methods in plain PyTorch, as hooks on a plain model: an oracle that shares no code or table with the package.

It tells a sub-layer's parts by the names of the adapted model's parameters. Dropout must be off.
"""

import copy
import re

import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

ADDED = re.compile(r"(.*?)\.?(\w+)\.default\.(.*)")
_NORMS = {  # the FFN's, from its parent, and whether it comes first
    "distilbert": ("output_layer_norm", False), "bart": ("final_layer_norm", False),
    "mbart": ("final_layer_norm", True), "whisper": ("final_layer_norm", True), "t5": ("layer_norm", True),
    "gpt2": ("ln_2", True), "vit": ("layernorm_after", True), "gemma2": ("pre_feedforward_layernorm", True),
    "gemma3_text": ("pre_feedforward_layernorm", True),
}  # fmt: skip


def _attention(module, q, k, v, mask, scaling=None, softcap=None, position_bias=None, **_):
    def spread(tensor):
        return tensor.repeat_interleave(q.shape[1] // tensor.shape[-3], dim=-3)

    def scores(keys):
        raw = q @ spread(keys).mT * (scaling or q.shape[3] ** -0.5)
        return raw if softcap is None else softcap * (raw / softcap).tanh()

    real = scores(k) + (0 if position_bias is None else position_bias) + (0 if mask is None else mask)
    out = real.softmax(-1) @ spread(v)
    if hasattr(module, "by_hand"):
        prefix_k, prefix_v, gated = module.by_hand
        gate = (scores(prefix_k).logsumexp(-1) - real.logsumexp(-1)).sigmoid()[..., None]
        change, module.gate = scores(prefix_k).softmax(-1) @ spread(prefix_v), gate
        out = (1 - gate) * out + gate * change if gated else out + change
    if hasattr(module, "heads"):
        out = out + module.heads["scale"] * F.relu(q @ spread(module.heads["down"]).mT) @ spread(module.heads["up"]).mT
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register("by_formula", _attention)
AttentionMaskInterface.register("by_formula", masking_utils.eager_mask)


def _bottleneck(own, x):
    return own["scale"] * F.linear(F.relu(F.linear(x, own["down"], own["down_bias"])), own["up"], own["up_bias"])


def _note(module, seen, name):
    def note(_, args, kwargs):
        seen[name] = args[0] if args else kwargs["hidden_states"]

    module.register_forward_pre_hook(note, with_kwargs=True)


def _add_adapters(plain, path, found, normed):
    """h becomes h + A(h) + B(x), or with Pfeiffer's, h + A(LN(residual + h)) + B(x)."""
    host, seen, family = plain.get_submodule(path), {}, plain.config.model_type
    parent = plain.get_submodule(path.rpartition(".")[0])
    if hasattr(host, "LayerNorm"):  # BERT's, which is called with (the inner activations, x)
        host.register_forward_pre_hook(lambda _, args: seen.update(x=args[1], residual=args[1]))
        host, norm = host.dense, host.LayerNorm
    else:
        _note(parent.fc1 if path.endswith("fc2") else host, seen, "x")
        name, first = _NORMS.get(family, ("post_attention_layernorm", True))
        if normed:
            _note((norm := getattr(parent, name)) if first else getattr(parent, "fc1", host), seen, "residual")
            norm = getattr(parent, name)

    def change(_, args, output):
        h = output[0] if isinstance(output, tuple) else output
        if "sequential" in found:
            h = h + _bottleneck(found["sequential"], norm(seen["residual"] + h) if normed else h)
        if "parallel" in found:
            h = h + _bottleneck(found["parallel"], seen["x"])
        return (h, *output[1:]) if isinstance(output, tuple) else h

    host.register_forward_hook(change)


def _add_prefixes(plain, path, attribute, own, gated):
    vectors, cross = own["embedding"], attribute.startswith("cross")
    if "mlp.0.weight" in own:
        hidden = F.linear(vectors, own["mlp.0.weight"], own["mlp.0.bias"]).tanh()
        vectors = F.linear(hidden, own["mlp.2.weight"], own["mlp.2.bias"])
    attentions = [
        module
        for name, module in plain.get_submodule(path).named_modules()
        if hasattr(module, "is_causal") and cross == name.endswith(("encoder_attn", "EncDecAttention"))
    ]
    heads = getattr(plain.config, "num_key_value_heads", plain.config.num_attention_heads)
    layers = vectors.unflatten(1, (len(attentions), 2, heads, -1)).permute(1, 2, 3, 0, 4)
    for attention, (keys, values) in zip(attentions, layers, strict=True):
        attention.by_hand = keys, values, gated


def by_formula(model, base):
    """`base` is the model before it was adapted. The result runs on the adapted model's own parameters, once."""
    plain, weights = copy.deepcopy(base), dict(model.named_parameters(remove_duplicate=False))
    deltas = [method for method in model.adapter_record.methods if hasattr(method, "form")]
    for path, module in plain.named_modules():
        for name in module._parameters:
            module._parameters[name] = weights.get(f"{path}.{name}".lstrip("."))
        if hasattr(module, "config"):
            module.config._attn_implementation = "by_formula"
    added, adapters = {}, {}
    for match in filter(None, map(ADDED.fullmatch, weights)):
        added.setdefault((match[1], match[2]), {})[match[3]] = weights[match[0]]
    for (path, attribute), own in added.items():
        at_attention = re.search("attention|attn", path.rpartition("layer")[2], re.IGNORECASE)
        site = "head" if attribute == "head_adapter" else "attention" if at_attention else "ffn"
        point = ("adapter", "parallel" if site == "head" else attribute, site)
        form = "prefix" if attribute.endswith("prefix") else attribute
        delta = next((d for d in deltas if d.form == form or (d.form, d.insertion, d.site) == point), None)
        own.setdefault("scale", delta and delta.scale)
        host = plain.get_submodule(path)
        if attribute == "lora":
            host.register_forward_hook(lambda _, args, y, w=own: y + w["scale"] * args[0] @ w["down"].T @ w["up"].T)
        elif attribute == "bitfit":
            shape = (-1, *[1] * (host.weight.dim() - 2))  # a convolution's channels come first
            host.register_forward_hook(lambda _, args, y, bias=own["bias"].view(shape): y + bias)  # noqa: B008
        elif attribute == "head_adapter":
            host.heads = own
        elif attribute.endswith("prefix"):
            _add_prefixes(plain, path, attribute, own, delta.composition == "gated")
        else:
            found = adapters.setdefault(path.removesuffix(".dropout"), {"normed": False})
            found |= {attribute: own, "normed": found["normed"] or delta.after_norm}
    for path, found in adapters.items():
        _add_adapters(plain, path, found, found["normed"])
    return plain
