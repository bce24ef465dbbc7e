"""Tiny random models, and MAM written out by hand as an oracle that shares no code with the package."""

import io

import torch
import torch.nn.functional as F
import transformers

import peft_kernels as pk

FAMILIES = {"bert": transformers.BertConfig, "roberta": transformers.RobertaConfig}
MAM = pk.MAM(prefix_length=3, rank=4, scale=2.0, prefix_hidden=8)
PAD = 1


def tiny(
    family="roberta", auto=transformers.AutoModelForSequenceClassification, dropout=0.0, num_hidden_layers=2, **options
):
    config = FAMILIES[family](
        vocab_size=50, hidden_size=32, num_attention_heads=2, intermediate_size=48,
        num_hidden_layers=num_hidden_layers, max_position_embeddings=26, pad_token_id=PAD, num_labels=3,
        initializer_range=0.2, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **options,
    )  # fmt: skip
    return auto.from_config(config)


def adapted(*methods, **options):
    """With every new parameter moved off its start, so that each one matters."""
    model = pk.adapt(tiny(**options), *(methods or [MAM]))
    with torch.no_grad():
        for parameter in trainable(model).values():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def batch(lengths=(9, 4, 6), device="cpu"):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, 50, mask.shape).masked_fill(~mask, PAD)
    tensors = {"input_ids": ids, "attention_mask": mask.long(), "labels": torch.randint(3, (len(lengths),))}
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def gradients(model, *batches):
    """Of the summed loss: all forward passes, and then one backward."""
    model.zero_grad()
    sum(model(**inputs).loss for inputs in batches).backward()
    return {name: parameter.grad for name, parameter in trainable(model).items()}


def by_hand(base, input_ids, attention_mask, scale=2.0):
    """An encoder's last hidden state, by concatenation and plain layers, from the same parameters."""
    weights = dict(base.named_parameters())

    def linear(x, path):
        return F.linear(x, weights[f"{path}.weight"], weights[f"{path}.bias"])

    def adapter(x, host, factor=1.0):
        path = f"{host}.default"
        if f"{path}.down" not in weights:
            return 0
        hidden = F.relu(F.linear(x, weights[f"{path}.down"], weights[f"{path}.down_bias"]))
        return weights.get(f"{path}.scale", factor) * F.linear(
            hidden, weights[f"{path}.up"], weights[f"{path}.up_bias"]
        )

    def join(x, inner, path):
        h = linear(inner, f"{path}.dense")
        total = x + h + adapter(x, f"{path}.parallel", scale) + adapter(h, f"{path}.dropout.sequential")
        return F.layer_norm(total, [32], weights[f"{path}.LayerNorm.weight"], weights[f"{path}.LayerNorm.bias"], 1e-12)

    network = "encoder.self_prefix.default"
    vectors = weights.get(f"{network}.embedding", next(iter(weights.values())).new_zeros(0, 128))
    if f"{network}.mlp.0.weight" in weights:
        vectors = linear(linear(vectors, f"{network}.mlp.0").tanh(), f"{network}.mlp.2")
    prefixes = vectors.view(-1, 2, 2, 32).expand(len(input_ids), -1, -1, -1, -1)  # [B, L, layer, key or value, width]
    mask = F.pad(attention_mask, (len(vectors), 0), value=1).bool()[:, None, None]

    x = base.embeddings(input_ids=input_ids)
    for i in range(2):
        layer = f"encoder.layer.{i}"
        q, k, v = (linear(x, f"{layer}.attention.self.{name}") for name in ("query", "key", "value"))
        k, v = torch.cat([prefixes[:, :, i, 0], k], 1), torch.cat([prefixes[:, :, i, 1], v], 1)
        heads = F.scaled_dot_product_attention(*(t.unflatten(2, (2, 16)).transpose(1, 2) for t in (q, k, v)), mask)
        x = join(x, heads.transpose(1, 2).flatten(2), f"{layer}.attention.output")
        x = join(x, F.gelu(linear(x, f"{layer}.intermediate.dense")), f"{layer}.output")
    return x


def snapshot(model):
    modules = [
        (name, sorted(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks)) for name, m in model.named_modules()
    ]
    parameters = [(name, p.requires_grad, p.dtype) for name, p in model.named_parameters()]
    return modules, parameters, model.config._attn_implementation
