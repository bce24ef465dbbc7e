"""The parity probe's tools. A rewrite is first run beside the model's own code, on a stub copy of the model.

The copy has the model's classes and attributes, but no hooks and made-up weights that take no memory. So a probe is
quick at any size, works on quantised, sharded and meta-device models, and leaves no trace.
"""

import copy
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from peft_kernels.backends.choice import use_backend
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.patch import hf_compat, patch_set, torch_compat
from peft_kernels.models.patch.patch_set import original_class
from peft_kernels.models.patch.torch_compat import children

T = TypeVar("T")
LINEARS = (nn.Linear, Conv1D)
_DRAWS = ("rand", "bernoulli", "multinomial", "exponential_", "normal", "poisson", "geometric_", "cauchy_")
_UNTELLING = re.compile(r"_(idx|index|id|number|num)$|^(training|gradient_checkpointing|is_swapped|peft_kernels.*)$")
_MOST_UNDAMPED = 8  # layers
_LEAST_LAYERS = 2  # of a stub, so that it shows what one layer hands to the next


def shape_of(linear: Any) -> tuple[int, int]:
    """(out, in), of a quantised layer too."""
    return (linear.nf, linear.nx) if isinstance(linear, Conv1D) else (linear.out_features, linear.in_features)


def values(*shape: int) -> Tensor:
    """Between -1 and 1, from no random numbers. The axes overlap in memory."""
    pool = torch.arange(1, sum(shape) + 2, dtype=torch.float64).square().sin().float()
    return pool.as_strided(shape, (1,) * len(shape))


def agree(ours: Tensor, theirs: Tensor, share: float = 1e-4) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= share * theirs.abs().max())


def attempt(probe: Callable[[], T], failed: Callable[[Exception], T] | None = None) -> T | None:
    """In a thread of its own, which has none of the caller's autocast, grad mode, tensor modes or context.

    Code that cannot take the probe's input is not the code that we would replace.
    """
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(use_backend("reference")(probe)).result()
        except Exception as error:
            return None if failed is None else failed(error)


class StubLinear(nn.Module):
    def __init__(self, out: int, width: int, seed: int = 0, gain: float = 1) -> None:
        super().__init__()
        self.weight, self.scale, self.index = values(out, width), gain * values(out), (torch.arange(out) + seed) % width
        self.out_features, self.in_features, self.bias = out, width, None

    def forward(self, x: Tensor) -> Tensor:
        return (x[..., self.index] * self.scale).contiguous()


class StubOps(TorchFunctionMode):
    """For a whole stub's pass. It draws no global random numbers, and takes made-up weights as `StubLinear` does."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[int] = []  # the size of each that was asked for, but for dropout's

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("linear", "matmul", "__matmul__", "mm", "bmm") and len(args) > 1 and _is_made_up(args[1]):
            x, weight = args[0], args[1].mT if name == "linear" else args[1]
            first = weight[..., :1, :] if weight.dim() > 2 else weight[0]
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            y = x[..., torch.arange(weight.shape[-1]) % x.shape[-1]] * first
            return (y if bias is None else y + bias).contiguous()
        if "dropout" in name:
            return args[0]
        if name == "gumbel_softmax":
            return args[0].softmax(kwargs.get("dim", -1))
        if (name != "normalize" and name.startswith(_DRAWS)) or name.endswith(("uniform_", "normal_")):
            result = function(*args, **kwargs | {"generator": torch.Generator().manual_seed(0)})
            self.draws.append(result.numel())
            return result
        return function(*args, **kwargs)


class NothingUnseen(TorchFunctionMode):
    """Values would show neither a dropout nor a limit that they do not reach."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name.startswith(("clamp", "clip")) or ("dropout" in name and kwargs.get("p") and kwargs.get("training")):
            raise ValueError(f"it calls {name}")
        return function(*args, **kwargs)


def _is_made_up(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.stride()[-2:] == (1, 1) and min(weight.shape[-2:]) > 1


def implementation(config: PreTrainedConfig) -> str:
    """The attention under which a stub runs: the model's own, or else the one that every model has."""
    return "sdpa" if str(hf_compat.attention_name(config)).endswith("sdpa") else "eager"


def _kind_of(module: nn.Module) -> tuple[object, ...]:
    """Without the numbers that differ from layer to layer, such as its index."""
    own = ((name, value) for name, value in vars(module).items() if isinstance(value, (int, str)))
    return original_class(module), *((name, value) for name, value in own if not _UNTELLING.search(name))


def kinds_of(layers: nn.Module) -> list[object]:
    """Equal for layers that are built alike."""
    modules = [list(base_modules(torch_compat.unwrapped(layer))) for layer in children(layers).values()]
    config = next((vars(own)["config"] for layer in modules for own in layer if "config" in vars(own)), None)
    types = getattr(config, "layer_types", None) or ()
    return [(tuple(types[index : index + 1]), *map(_kind_of, own)) for index, own in enumerate(modules)]


def has_own_code(linear: nn.Module) -> bool:
    """As a router has, unlike a quantised layer."""
    return original_class(linear).forward.__module__.startswith("transformers.models.")


def stub_copy(module: nn.Module, memo: dict[int, Any] | None = None) -> Any:
    """Without our patches, adapters and wrappers, on the CPU, in float32, and with no layer after the first of
    the last kind."""
    memo, module = {} if memo is None else memo, torch_compat.unwrapped(module)
    if id(module) in memo:
        return memo[id(module)]
    if "base_layer" in children(module):  # peft's
        return stub_copy(children(module)["base_layer"], memo)
    if isinstance(module, LINEARS) and not has_own_code(module):
        return memo.setdefault(id(module), StubLinear(*shape_of(module), len(memo)))
    stub: Any = object.__new__(original_class(module))
    nn.Module.__init__(stub)
    own = {name: value for name, value in vars(module).items() if name not in vars(stub)}
    vars(stub).update({name: copy.copy(v) if isinstance(v, (list, dict, set)) else v for name, v in own.items()})
    children(stub).update(children(module))
    for real, stubbed in zip(torch_compat.own_tensors(module), torch_compat.own_tensors(stub), strict=True):
        stubbed.update({name: None if tensor is None else _stub_tensor(tensor) for name, tensor in real.items()})
    for patches in patch_set.pop_patches(stub, lasting=True):
        patches.restore(stub)
    for name in ("forward", "_old_forward", "_hf_hook", hf_compat.OWN_LOSS):
        vars(stub).pop(name, None)
    if isinstance(config := vars(stub).get("config"), PreTrainedConfig):
        stub.config = copy.deepcopy(config, memo)
        stub.config.output_attentions = stub.config.output_hidden_states = False
        hf_compat.run_experts_one_by_one(stub.config)
    parts = children(stub)
    if isinstance(stub, nn.ModuleList) and all(hasattr(layer, "gradient_checkpointing") for layer in stub):
        kinds = kinds_of(stub)
        parts = dict(list(parts.items())[: max(_LEAST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds), 0)])
    real, parts = dict(parts), {name: None if part is None else stub_copy(part, memo) for name, part in parts.items()}
    types = vars(config := vars(stub).get("config", stub)).get("layer_types") or ()
    for name in (name for name, part in real.items() if isinstance(part, nn.ModuleList) and len(part) == len(types)):
        vars(config)["layer_types"] = types[: len(parts[name])]  # some models go through the two together
    children(stub).clear()
    children(stub).update(parts)
    stub.training = False
    return memo.setdefault(id(module), stub)


def damp(layers: list[nn.Module]) -> None:
    """Through many layers of made-up weights, a rounding would grow to look like a fault. Smaller norms stop that."""
    for parameter in (
        p for layer in layers for p in layer.parameters() if p.dim() == 1 and len(layers) > _MOST_UNDAMPED
    ):
        parameter.data = parameter.data / 4


def _stub_tensor(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter) or (tensor.is_meta and tensor.is_floating_point()):
        return nn.Parameter(values(*getattr(tensor, "ds_shape", tensor.shape)), requires_grad=False)
    tensor = torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().cpu()
    tensor = tensor.clone() if tensor.numel() < 1 << 16 else tensor  # a norm's statistics are updated in place
    return tensor.float() if tensor.is_floating_point() else tensor
