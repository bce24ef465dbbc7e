"""`adapt` with peft's `LoraConfig`. peft's own code says which modules it selects."""

import copy
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from peft_kernels.checkpoint import peft_format
from peft_kernels.methods import primitives
from peft_kernels.models.adapt import Plan
from peft_kernels.models.adapters.registry import base_parameters
from peft_kernels.models.patch.state import Options
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import LINEARS
from peft_kernels.models.tuners import tuner_of

_INSTEAD = "call peft.get_peft_model, and then pk.fuse"


def _check(config: Any) -> None:
    if type(config) is not sys.modules["peft"].LoraConfig:
        raise TypeError(f"of peft's configurations adapt takes LoraConfig, not {type(config).__name__}; {_INSTEAD}")
    unmet = {name: bool(value) and name not in peft_format.UNDERSTOOD for name, value in config.to_dict().items()}
    unmet["init_lora_weights"] = config.init_lora_weights not in (True, False, "gaussian")
    unmet["eva_config"] = config.eva_config is not None
    unmet["runtime_config"] = config.runtime_config.ephemeral_gpu_offload
    unmet["bias"] = config.bias not in ("none", "all", "lora_only")
    for name in filter(unmet.get, unmet):
        raise ValueError(f"the LoraConfig has {name}={getattr(config, name)!r}, which adapt cannot honour; {_INSTEAD}")
    if config.inference_mode:
        raise ValueError("the LoraConfig has inference_mode=True, and adapt makes an adapter to train; set it to False")


def _resolved(spec: ModelSpec, config: Any) -> Any:
    """A copy, with what peft fills in for this model."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULTS
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    model, config = spec.model, copy.deepcopy(config)
    config.modules_to_save = [*(config.modules_to_save or ()), *peft_format.HEADS.get(config.task_type, ())]
    convert_peft_config_for_transformers(config, model, None)
    if config.target_parameters:
        raise ValueError(
            f"peft would put this LoraConfig on the parameters {sorted(config.target_parameters)} of experts or their "
            f"router, which are no linear layers; leave those out of target_modules, or {_INSTEAD}"
        )
    if config.target_modules is None:
        if (default := DEFAULTS.get(model.config.model_type)) is None:
            raise ValueError(f"peft has no default target_modules for {model.config.model_type!r}; name them")
        config.target_modules = default
    if isinstance(config.target_modules, str) and config.target_modules.lower() == "all-linear":
        head = model.get_output_embeddings()
        config.target_modules = {path for m, path in spec.paths.items() if isinstance(m, LINEARS) and m is not head}
    return config


def _hosts(spec: ModelSpec, config: Any) -> dict[str, nn.Module]:
    from peft.tuners.tuners_utils import check_target_module_exists

    hosts = {path: module for module, path in spec.paths.items() if path and check_target_module_exists(config, path)}
    for path in (path for path, module in hosts.items() if not isinstance(module, LINEARS)):
        kind = type(hosts[path]).__name__
        raise ValueError(f"target_modules selects {path}, a {kind}, and adapt's LoRA is for linear layers; {_INSTEAD}")
    if not hosts:
        raise ValueError(f"the LoraConfig selects no module, with target_modules={config.target_modules!r}")
    return hosts


def _check_matched(spec: ModelSpec, config: Any) -> None:
    """peft passes over a name that matches nothing, as long as another one matches."""
    paths = [f".{path}" for path, _ in spec.model.named_modules(remove_duplicate=False)]
    for option in ("target_modules", "modules_to_save"):
        for name in () if isinstance(names := getattr(config, option) or (), str) else sorted(names):
            usual = option == "modules_to_save" and name in peft_format.HEADS.get(config.task_type, ())
            if not usual and not any(path.endswith(f".{name}") for path in paths):
                raise ValueError(f"{option} holds {name!r}, which matches no module of {type(spec.model).__name__}")


def _trained(spec: ModelSpec, config: Any, hosts: Iterable[str]) -> list[str]:
    """The keys of the base model's parameters that `modules_to_save` and `bias` unfreeze."""
    parameters, biases = base_parameters(spec.model, tied=True), {f"{path}.bias" for path in hosts}
    whole = {key for key in parameters for name in config.modules_to_save if f".{name}." in f".{key}"}
    keys = {"none": (), "lora_only": biases, "all": [key for key in parameters if f".{key}".endswith(".bias")]}
    trained = {parameters[key]: key for key in (*keys[config.bias], *sorted(whole)) if key in parameters}
    for key, parameter in ((key, parameter) for key, parameter in parameters.items() if parameter in trained):
        if trained[parameter] in whole and trained[parameter] != key and not config.ensure_weight_tying:
            raise ValueError(
                f"modules_to_save would have peft train {trained[parameter]} apart from {key}, and the two are tied; "
                f"set ensure_weight_tying=True, or {_INSTEAD}"
            )
        if not parameter.is_floating_point() or parameter.is_meta:
            raise ValueError(f"the LoraConfig trains {key}, which is quantised or offloaded")
    tables = [key for key, parameter in parameters.items() if f"{key.rpartition('.')[0]}.bias" in biases]
    for key in tables if config.ensure_weight_tying else ():
        if sum(other is parameters[key] for other in parameters.values()) > 1:
            raise ValueError(f"ensure_weight_tying would tie the LoRA beside {key} to an embedding's; {_INSTEAD}")
    head = {parameter for module in spec.task_head for parameter in module.parameters(recurse=False)}
    return [key for key, parameter in base_parameters(spec.model).items() if parameter in trained.keys() - head]


class _ConfiguredPlan(Plan):
    def __init__(self, model: Any, given: Any, others: Sequence[Any], name: str) -> None:
        _check(given)
        _check_matched(spec := ModelSpec.for_adapting(model), given)
        hosts = _hosts(spec, config := _resolved(spec, given))
        self.trained = _trained(spec, config, hosts)
        deltas = peft_format.deltas(vars(config), hosts)
        super().__init__(model, (*deltas, *primitives(others)), name)
        made = {path: added for (path, _), added in self.additions.items() if added.method in deltas}
        for path in sorted(set(made) ^ set(hosts)):
            raise ValueError(f"adapt cannot tell {path} from a module whose path ends alike; {_INSTEAD}")
        if config.init_lora_weights is not True:
            for added in made.values():
                _draw(added.module, config.init_lora_weights)
            tuner_of(deltas[0]).start(self.spec, deltas[0], list(made.values()))  # DoRA's magnitudes

    def carry_out(self, options: Options, changed: Iterable[str] = ()) -> None:
        super().carry_out(options, (*changed, *self.trained))
        for key in self.trained:
            self.spec.model.get_parameter(key).requires_grad_(True)


@torch.no_grad()
def _draw(update: Any, init: bool | str) -> None:
    """As peft's "gaussian" does; or as False does, which leaves both matrices as a new linear layer's."""
    if init == "gaussian":
        update.down.normal_(std=1 / len(update.down))
    else:
        nn.init.kaiming_uniform_(update.up, a=math.sqrt(5))


def plan_for(model: Any, methods: Sequence[Any], name: str) -> Plan:
    """peft is an extra, and whoever has one of its configurations has imported it."""
    kind = getattr(sys.modules.get("peft"), "PeftConfig", ())
    configs = [method for method in methods if isinstance(method, kind)]
    if len(configs) > 1:
        raise ValueError("an adapter takes one LoraConfig; use its rank_pattern and alpha_pattern, or another name")
    others = [method for method in methods if not isinstance(method, kind)]
    return _ConfiguredPlan(model, configs[0], others, name) if configs else Plan(model, others, name)
