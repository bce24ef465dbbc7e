"""Looking at a model, and copying it."""

import io

import torch


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def snapshot(model):
    modules = [
        (name, sorted(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks)) for name, m in model.named_modules()
    ]
    parameters = [(name, p.requires_grad, p.dtype) for name, p in model.named_parameters()]
    return modules, parameters, model.config._attn_implementation
