"""Writing LoRA and DoRA as peft and vLLM read them."""

import collections
import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from peft_kernels.checkpoint import files
from peft_kernels.checkpoint.files import Tensors
from peft_kernels.checkpoint.peft_format import HEADS, MATRICES, ROOT, WITH_DORA
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.methods import Delta
from peft_kernels.models.adapters.registry import base_parameters, base_state
from peft_kernels.models.patch.torch_compat import plain_key
from peft_kernels.models.spec.model_spec import ModelSpec

_TASKS = {
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
    "CausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ConditionalGeneration": "SEQ_2_SEQ_LM",
}
_EXPERTS = ("gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")  # by which peft also targets fused experts


class NotForPeft(ValueError):
    """It says what peft cannot hold."""


def _ends(path: str) -> list[str]:
    """The names that select a module in peft, from the shortest."""
    parts = path.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _within(key: str, modules: Iterable[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{module}." for module in modules))


def _target_modules(spec: ModelSpec, hosts: Iterable[str]) -> list[str]:
    """For each matrix, the shortest name that selects no module without LoRA: "q_proj", where all of those have it."""
    taken = {end for path in set(map(plain_key, spec.paths.values())).difference(hosts) for end in _ends(path)}
    if any(parameter.dim() == 3 and "expert" in key for key, parameter in base_parameters(spec.model).items()):
        taken.update(_EXPERTS)
    usable = ([end for end in _ends(host) if end not in taken and not end[0].isdigit()] or [host] for host in hosts)
    return list(dict.fromkeys(ends[0] for ends in usable))


def _task(model: Any) -> str | None:
    task = next((task for ending, task in _TASKS.items() if type(model).__name__.endswith(ending)), None)
    task = "CAUSAL_LM" if task == "SEQ_2_SEQ_LM" and not model.config.is_encoder_decoder else task
    return task if model.main_input_name == "input_ids" else None


def _modules_to_save(spec: ModelSpec, saved: Saved, rest: Tensors, head: set[str]) -> list[str]:
    """peft saves and replaces modules as a whole: a head, a pooler, and those that the adapter came with."""
    model, whole = spec.model, dict[str, None]()
    declared = set(model.adapter_record.changed).difference(saved.frozen, getattr(model, "changed_weights", ()))
    parameters = {plain_key(key): parameter for key, parameter in base_parameters(model, tied=True).items()}
    uses = collections.Counter(parameters.values())
    for key, parts in ((key, key.split(".")) for key in rest):
        if key not in head and (key not in declared or key not in parameters or uses[parameters[key]] > 1):
            raise NotForPeft(f"it changes the base model's {key}")
        end = parts.index("pooler") + 1 if "pooler" in parts else 1 if key in head else -1
        whole[".".join(parts[:end])] = None
    names = {*whole, *HEADS.get(str(_task(model)), ())}
    wrapped = [path for path in map(plain_key, spec.paths.values()) if names.intersection(_ends(path))]
    if apart := {key for key in map(plain_key, base_state(model)) if _within(key, wrapped)} ^ set(rest):
        raise NotForPeft(f"peft saves whole modules, and the adapter has a part of that of {min(apart)}")
    return list(whole)


def _folded(weight: torch.Tensor, own: Tensors, scale: float) -> torch.Tensor:
    weight = weight.to(own["up"]) + scale * (own["up"] @ own["down"])
    return weight * (own["magnitude"] / weight.norm(dim=1))[:, None] if "magnitude" in own else weight


def export(spec: ModelSpec, saved: Saved, head: set[str]) -> dict[str, Any]:
    """peft's two files. `head` has the keys of the task head and of a pooler."""
    model = spec.model
    changes = {"peft's own layers": saved.base.get("peft_layers"), "noise": saved.noises, "new words": saved.vocabulary}
    for change in filter(changes.get, changes):
        raise NotForPeft(f"its base has {change}")
    for method in (method for method in saved.methods if not (isinstance(method, Delta) and method.form == "lora")):
        raise NotForPeft(f"it has {method}, which is no LoRA")
    hosts: dict[str, Any] = {
        plain_key(path): m for m, path in spec.paths.items() if saved.name in getattr(m, "lora", ())
    }
    if len(kinds := {host.lora[saved.name].magnitude is not None for host in hosts.values()}) > 1:
        raise NotForPeft("peft has DoRA on all matrices or on none")
    names, mark = WITH_DORA if (dora := any(kinds)) else MATRICES, f".lora.{saved.name}."
    rest = {key: tensor for key, tensor in saved.tensors.items() if key.rpartition(mark)[0] not in hosts}
    whole = _modules_to_save(spec, saved, rest, head)
    tensors, ranks, alphas = {f"{ROOT}{key}": tensor for key, tensor in rest.items()}, {}, {}
    for path, host in list(hosts.items()):
        own = {ours: saved.tensors[f"{path}{mark}{ours}"] for ours in names.values()}
        scale = float(saved.tensors.get(f"{path}{mark}scale", host.lora[saved.name].scale))
        if not _within(path, whole):
            tensors |= {f"{ROOT}{path}.{theirs}": own[ours] for theirs, ours in names.items()}
            ranks[path], alphas[path] = len(own["down"]), len(own["down"]) * scale
        elif isinstance(hosts.pop(path), Conv1D):  # peft puts no LoRA into a module that it saves
            tensors[f"{ROOT}{path}.weight"] = _folded(rest[f"{path}.weight"].T, own, scale).T.contiguous()
        else:
            tensors[f"{ROOT}{path}.weight"] = _folded(rest[f"{path}.weight"], own, scale)
    if not hosts:
        raise NotForPeft("its LoRA lies in the task head alone")
    rank, alpha, task = next(iter(ranks.values())), next(iter(alphas.values())), _task(model)
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config = {
        "peft_type": "LORA",
        "task_type": task,
        "auto_mapping": None if task else kind,
        "base_model_name_or_path": model.config.name_or_path or None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": max(host.lora[saved.name].dropout for host in hosts.values()),
        "rank_pattern": {re.escape(path): own for path, own in ranks.items() if own != rank},
        "alpha_pattern": {re.escape(path): own for path, own in alphas.items() if own != alpha},
        "target_modules": _target_modules(spec, hosts),
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(isinstance(host, Conv1D) for host in hosts.values()),
    }
    return {files.PEFT_CONFIG: config | ({"use_dora": True} if dora else {}), files.PEFT_WEIGHTS: tensors}
