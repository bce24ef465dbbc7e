"""LoRA and DoRA as peft saves them, in both directions."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.pytorch_utils import Conv1D

from peft_kernels.checkpoint import files
from peft_kernels.checkpoint.files import CheckpointError, Tensors
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.methods import Delta, LoRA
from peft_kernels.models.adapters.registry import base_modules, base_state
from peft_kernels.models.patch.torch_compat import plain_key
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import LINEARS

_ROOT = "base_model.model."
_MATRICES = {"lora_A.weight": "down", "lora_B.weight": "up"}
_WITH_DORA = _MATRICES | {"lora_magnitude_vector": "magnitude"}
_TASKS = {
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
    "CausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ConditionalGeneration": "SEQ_2_SEQ_LM",
}
_UNDERSTOOD = {  # any other option that is set makes a variant, or may come to
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha",
    "lora_dropout", "megatron_core", "modules_to_save", "peft_type", "peft_version", "qalora_group_size", "r",
    "alpha_pattern", "rank_pattern", "revision", "runtime_config", "target_modules", "task_type", "use_rslora",
    "use_dora",
}  # fmt: skip
_INSTEAD = "load it with peft, and call pk.fuse"


def with_our_keys(tensors: Tensors, name: str) -> Tensors:
    def ours(key: str) -> str:
        key = key.removeprefix(_ROOT).replace(".base_layer.", ".")
        key = key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")  # peft reads both
        for ending, own in _WITH_DORA.items():
            key = key.replace(f".{ending}", f".lora.{name}.{own}")
        return key

    copies = (".original_module.", ".modules_to_save.")  # of a saved module's biases, with bias="all"
    return {ours(key): tensor for key, tensor in tensors.items() if not any(part in key for part in copies)}


def _whole_modules(keys: Iterable[str]) -> list[str]:
    """peft saves and replaces a head, or a pooler, as a whole."""
    paths = (key.split(".") for key in keys)
    return list(dict.fromkeys(".".join(p[: p.index("pooler") + 1] if "pooler" in p else p[:1]) for p in paths))


def export(spec: ModelSpec, saved: Saved, head: set[str]) -> dict[str, Any] | None:
    """peft's two files. None unless the checkpoint is LoRA and `head`, which counts a pooler, on an unchanged base."""
    model = spec.model
    if saved.base.get("peft_layers") or saved.noises or saved.vocabulary:
        return None
    if not all(isinstance(method, Delta) and method.form == "lora" for method in saved.methods):
        return None
    hosts: dict[str, Any] = {
        plain_key(path): m for m, path in spec.paths.items() if saved.name in getattr(m, "lora", ())
    }
    if len(kinds := {host.lora[saved.name].magnitude is not None for host in hosts.values()}) > 1:
        return None  # peft has DoRA on all matrices or on none
    names = _WITH_DORA if (dora := any(kinds)) else _MATRICES
    rest = {key: tensor for key, tensor in saved.tensors.items() if key.rsplit(".", 3)[0] not in hosts}
    whole = _whole_modules(rest)
    keys = map(plain_key, base_state(model))
    inside = {key for key in keys if key.startswith(tuple(f"{w}." for w in whole))}
    if (
        not head.issuperset(rest)
        or inside != set(rest)
        or any(host.startswith(tuple(f"{w}." for w in whole)) or host in whole for host in hosts)
    ):
        return None
    tensors, ranks, alphas = {f"{_ROOT}{key}": tensor for key, tensor in rest.items()}, {}, {}
    for path, host in hosts.items():
        own = f"{path}.lora.{saved.name}"
        tensors |= {f"{_ROOT}{path}.{theirs}": saved.tensors[f"{own}.{ours}"] for theirs, ours in names.items()}
        ranks[path] = len(saved.tensors[f"{own}.down"])
        alphas[path] = ranks[path] * float(saved.tensors.get(f"{own}.scale", host.lora[saved.name].scale))
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    task = next((task for ending, task in _TASKS.items() if type(model).__name__.endswith(ending)), None)
    task = task if model.main_input_name == "input_ids" else None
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
        "target_modules": list(hosts),
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(isinstance(host, Conv1D) for host in hosts.values()),
    }
    return {files.PEFT_CONFIG: config | ({"use_dora": True} if dora else {}), files.PEFT_WEIGHTS: tensors}


def _by_pattern(config: dict[str, Any], patterns: str, default: str, path: str) -> Any:
    matching = (value for key, value in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", path))
    return next(matching, config.get(default, 8))


def _targeted(spec: ModelSpec, config: dict[str, Any]) -> list[str]:
    """The layers' matrices that peft would adapt, where that is plain from the configuration."""
    targets = config.get("target_modules")
    if not targets or any(config.get(name) not in (None, []) for name in ("exclude_modules", "layers_to_transform")):
        return []
    pattern = targets if isinstance(targets, str) else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
    whole = "|".join(map(re.escape, config.get("modules_to_save") or ["?"]))
    layers = {module for stack in spec.stacks for layer in stack.layers for module in base_modules(layer)}
    paths = (path for m, path in spec.paths.items() if m in layers and isinstance(m, LINEARS))
    return [p for p in paths if re.fullmatch(pattern, p) and not re.fullmatch(rf"(.*\.)?({whole})(\..*)?", p)]


def read(folder: Path, config: dict[str, Any], spec: ModelSpec) -> Saved:
    if config["peft_type"] != "LORA":
        raise CheckpointError(f"{folder} holds peft's {config['peft_type']}, and only its LoRA is read; {_INSTEAD}")
    for option in (option for option, value in config.items() if value and option not in _UNDERSTOOD):
        raise CheckpointError(f"{folder} holds a LoRA with {option}={config[option]!r}, which is not read; {_INSTEAD}")
    if (init := config.get("init_lora_weights", True)) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise CheckpointError(f"{folder} holds a LoRA started by {init!r}, which changes the base model; {_INSTEAD}")
    tensors = with_our_keys(files.read_tensors(folder, files.PEFT_WEIGHTS, "adapter_model.bin"), "default")
    if others := [key for key in tensors if ".lora_" in key]:
        raise CheckpointError(f"{folder} has {others[0]}, and only a LoRA on linear layers is read; {_INSTEAD}")
    found = [key.split(".lora.default.")[0] for key in tensors if ".lora.default." in key]
    if not found:
        raise CheckpointError(f"{folder} is damaged: it has no LoRA matrix")
    modules = {path: module for module, path in spec.paths.items()}
    groups: dict[tuple[int, float], list[str]] = {}
    for path in dict.fromkeys(found + _targeted(spec, config)):
        if not isinstance(modules.get(path), LINEARS):
            raise CheckpointError(f"wrong base: the adapter has a LoRA on {path}, which is no linear layer here")
        rank = _by_pattern(config, "rank_pattern", "r", path)
        scale = _by_pattern(config, "alpha_pattern", "lora_alpha", path) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
        groups.setdefault((rank, scale), []).append(path)
    dropout, dora = config.get("lora_dropout") or 0.0, bool(config.get("use_dora"))
    loras = [LoRA(*sizes, dropout, targets=paths, dora=dora) for sizes, paths in groups.items()]
    # peft saves the weight of an adapted embedding or LM head, although it does not train.
    frozen = {f"{path}.weight" for path in found} & set(tensors)
    base = {"name": config.get("base_model_name_or_path")}
    return Saved(tuple(delta for lora in loras for delta in lora.deltas), "default", tensors, frozen, base)
