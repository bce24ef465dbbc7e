"""Reading LoRA and DoRA as peft saves and configures them. `peft_export.py` writes them."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from peft_kernels.checkpoint import files, other_heads
from peft_kernels.checkpoint.files import CheckpointError, Tensors
from peft_kernels.checkpoint.saved import Saved
from peft_kernels.methods import Delta, LoRA
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import LINEARS
from peft_kernels.ops.arguments import check_count

ROOT = "base_model.model."
MATRICES = {"lora_A.weight": "down", "lora_B.weight": "up"}
WITH_DORA = MATRICES | {"lora_magnitude_vector": "magnitude"}
HEADS = {  # that peft adds to `modules_to_save`, by task
    "SEQ_CLS": ("classifier", "score", "pre_classifier"),
    "TOKEN_CLS": ("classifier", "score", "pre_classifier"),
    "QUESTION_ANS": ("qa_outputs",),
}
UNDERSTOOD = {  # any other option that is set makes a variant, or may come to
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha",
    "lora_dropout", "megatron_core", "modules_to_save", "peft_type", "peft_version", "qalora_group_size", "r",
    "alpha_pattern", "rank_pattern", "revision", "runtime_config", "target_modules", "task_type", "use_rslora",
    "use_dora",
}  # fmt: skip
_INSTEAD = "load it with peft, and call pk.fuse"


def with_our_keys(tensors: Tensors, name: str) -> Tensors:
    def ours(key: str) -> str:
        key = key.removeprefix(ROOT).replace(".base_layer.", ".")
        key = key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")  # peft reads both
        for ending, own in WITH_DORA.items():
            key = key.replace(f".{ending}", f".lora.{name}.{own}")
        return key

    copies = (".original_module.", ".modules_to_save.")  # of a saved module's biases, with bias="all"
    return {ours(key): tensor for key, tensor in tensors.items() if not any(part in key for part in copies)}


def read_tensors(folder: Path) -> Tensors:
    return with_our_keys(files.read_tensors(folder, files.PEFT_WEIGHTS, "adapter_model.bin"), "default")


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


def deltas(config: dict[str, Any], paths: Iterable[str]) -> tuple[Delta, ...]:
    """With the rank and the scale that peft gives the matrix at each path."""
    groups: dict[tuple[int, float], list[str]] = {}
    for path in paths:
        rank = _by_pattern(config, "rank_pattern", "r", path)
        check_count("r", rank)
        scale = _by_pattern(config, "alpha_pattern", "lora_alpha", path) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
        groups.setdefault((rank, scale), []).append(path)
    dropout, dora = config.get("lora_dropout") or 0.0, bool(config.get("use_dora"))
    return tuple(d for sizes, own in groups.items() for d in LoRA(*sizes, dropout, targets=own, dora=dora).deltas)


def check(folder: Path, config: dict[str, Any]) -> None:
    if config["peft_type"] != "LORA":
        raise CheckpointError(f"{folder} holds peft's {config['peft_type']}, and only its LoRA is read; {_INSTEAD}")
    for option in (option for option, value in config.items() if value and option not in UNDERSTOOD):
        raise CheckpointError(f"{folder} holds a LoRA with {option}={config[option]!r}, which is not read; {_INSTEAD}")
    if (init := config.get("init_lora_weights", True)) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise CheckpointError(f"{folder} holds a LoRA started by {init!r}, which changes the base model; {_INSTEAD}")


def read(folder: Path, config: dict[str, Any], spec: ModelSpec, head: bool) -> Saved:
    check(folder, config)
    tensors = read_tensors(folder)
    if others := [key for key in tensors if ".lora_" in key]:
        raise CheckpointError(f"{folder} has {others[0]}, and only a LoRA on linear layers is read; {_INSTEAD}")
    if not any(".lora.default." in key for key in tensors):
        raise CheckpointError(f"{folder} is damaged: it has no LoRA matrix")
    found = list(dict.fromkeys(key.split(".lora.default.")[0] for key in tensors if ".lora.default." in key))
    # peft saves the weight of an adapted embedding or LM head, although it does not train.
    frozen = {f"{path}.weight" for path in found} & set(tensors)
    saved = Saved(deltas(config, found), "default", tensors, frozen, {"name": config.get("base_model_name_or_path")})
    saved = other_heads.fitted(saved, spec, head)
    modules = {path: module for module, path in spec.paths.items()}
    found = [key.split(".lora.default.")[0] for key in saved.tensors if ".lora.default." in key]
    for path in (path for path in found if not isinstance(modules.get(path), LINEARS)):
        raise CheckpointError(f"wrong base: the adapter has a LoRA on {path}, which is no linear layer here")
    saved.methods += deltas(config, (path for path in _targeted(spec, config) if path not in found))  # to be missed
    return saved
