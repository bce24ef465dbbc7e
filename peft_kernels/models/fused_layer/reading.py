"""Reading a layer's modules into the blocks' plans, and finding what the blocks cannot run."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peft_kernels.models.adapters.registry import Named, served
from peft_kernels.models.fused_layer.parts import Parts
from peft_kernels.models.layers import blocks
from peft_kernels.models.layers.linear import MATMUL
from peft_kernels.models.patch import dispatch, torch_compat
from peft_kernels.models.patch.patch_set import is_just, original_class
from peft_kernels.models.patch.torch_compat import children
from peft_kernels.models.peft_compat import lora as peft_lora
from peft_kernels.nn import Adapter as AdapterModule
from peft_kernels.nn import LoRAUpdate
from peft_kernels.ops.blocks.plan import ABSENT, BESIDE_FFN, Adapter, Linear, Norm, Rotary


class Unfused(Exception):
    """With the reason why the layer's modules are called one by one."""


class Entry(NamedTuple):
    """One of a block's tensors. It is looked up at each call, in its module's own parameters."""

    holder: dict[str, Any]
    name: str
    kind: str  # "weight", "bias", "norm", "lora" or "adapter"
    shape: tuple[int, ...]
    rank: int = 0  # the largest in the kernel that reads it


def is_4bit(linear: nn.Module) -> bool:
    kind = original_class(linear)
    return (kind.__module__, kind.__name__) == ("bitsandbytes.nn.modules", "Linear4bit")


class Reader:
    """Collects the tensors of one block. `adapter` is a name, or a `MixedBatch`."""

    def __init__(self, adapter: Any, dtype: torch.dtype) -> None:
        self.adapter, self.dtype = adapter, dtype
        self.entries: list[Entry] = []
        self.quantised: dict[int, nn.Module] = {}  # by the place of the weight, as is the next
        self.mixed: dict[int, Named] = {}
        self.read: set[object] = set()  # the containers of adapters that the plan has taken in

    def place(self, module: Any, name: str, kind: str, *shape: int, rank: int = 0) -> int:
        parameters = torch_compat.own_tensors(module)[0]
        if name not in parameters and (name != "bias" or getattr(module, name, None) is not None):
            raise Unfused(f"the {name} of a {type(module).__name__} is no parameter")
        if parameters.get(name) is None:
            return ABSENT
        self.entries.append(Entry(parameters, name, kind, shape, rank))
        return len(self.entries) - 1

    def _chosen(self, host: nn.Module, attribute: str) -> Any:
        self.read.add(named := children(host).get(attribute))
        return children(named).get(self.adapter) if type(named) is Named and isinstance(self.adapter, str) else None

    def _note_mixed(self, host: nn.Module, attribute: str, place: int) -> None:
        if not isinstance(self.adapter, str) and type(named := children(host).get(attribute)) is Named:
            self.mixed[place] = named

    def _peft_update(self, layer: Any) -> tuple[Any, ...] | None:
        if not peft_lora.can_fuse(layer) or not issubclass(type(layer), peft_lora.FusedLora):
            raise Unfused(f"it has a {type(layer).__module__}.{type(layer).__name__}")
        names = peft_lora.active_adapters(layer)
        if layer.disable_adapters != layer.merged or not (names or layer.merged):
            return None
        if reason := peft_lora.fallback_reason(layer, self.dtype):
            raise Unfused(reason)
        (name, *others), up = names, layer.lora_B[names[0]]
        if others or name in layer.lora_variant or up.bias is not None:
            raise Unfused("a matrix has several LoRAs, DoRA, or a LoRA with a bias")
        dropout = layer.lora_dropout[name]
        rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        return layer.lora_A[name], "weight", up, "weight", up.in_features, layer.scaling[name], rate

    def _own_update(self, layer: nn.Module) -> tuple[Any, ...] | None:
        if (update := self._chosen(layer, "lora")) is None:
            return None
        if type(update) is not LoRAUpdate or isinstance(update.scale, Tensor) or update.magnitude is not None:
            raise Unfused("a LoRA has a learned scale, or is DoRA")
        return update, "down", update, "up", update.down.shape[0], update.scale, update.dropout * update.training

    def linear(self, module: Any, width: int) -> Linear:
        wrapped = "base_layer" in children(module)
        update, base = (self._peft_update(module), module.base_layer) if wrapped else (self._own_update(module), module)
        if not (is_just(base, nn.Linear) or is_4bit(base)) or MATMUL.get(base) or base.in_features != width:
            raise Unfused(f"it has a {type(base).__name__}, or HyperGrid")
        out = base.out_features
        linear = Linear(out, self.place(base, "weight", "weight", out, width), self.place(base, "bias", "bias", out))
        if is_4bit(base):
            self.quantised[linear.weight] = base
        self._note_mixed(module, "lora", linear.weight)
        if update is None:
            return linear
        first, down, second, up, rank, scale, rate = update
        places = self.place(first, down, "lora", rank, width), self.place(second, up, "lora", out, rank)
        return Linear(*linear[:3], *places, float(scale), float(rate))

    def norm(self, module: Any, width: int, dropout: Any = None) -> Norm:
        if (form := blocks.form_of_norm(module)) is None:
            raise Unfused(f"its {type(module).__name__} is no fused norm")
        if dropout is not None and (original_class(dropout) is not nn.Dropout or dropout.p == 1):
            raise Unfused(f"it has the dropout {dropout}")
        places = self.place(module, "weight", "norm", width), self.place(module, "bias", "norm", width)
        (eps, rms, shift), rate = form, 0.0 if dropout is None else float(dropout.p * dropout.training)
        return Norm(*places, eps, rms, shift, rate)

    def rotary(self, parts: Parts, size: int) -> Rotary:
        if size % 2 or len(parts.head_norms) == 1:
            raise Unfused("its heads have an odd size, or one norm")
        if not parts.head_norms:
            return Rotary()
        q, k = (self.norm(module, size) for module in parts.head_norms)
        if q[2:] != k[2:] or not q.rms:
            raise Unfused("the norms of q and k differ, or are no RMSNorms")
        return Rotary(q.weight, k.weight, q.eps, q.shift)

    def parallel_adapter(self, host: nn.Module, width: int) -> Adapter | None:
        self._note_mixed(host, "parallel", BESIDE_FFN)
        if (module := self._chosen(host, "parallel")) is None:
            return None
        if type(module) is not AdapterModule or isinstance(module.scale, Tensor):
            raise Unfused("an adapter has a learned scale")
        rank = module.down.shape[0]
        shapes = {"down": (rank, width), "up": (width, rank), "down_bias": (rank,), "up_bias": (width,)}
        down, up, down_bias, up_bias = (self.place(module, n, "adapter", *s, rank=rank) for n, s in shapes.items())
        rate = module.dropout * module.training
        return Adapter(down, up, down_bias, up_bias, module.scale, module.activation or "none", float(rate))


def check_nothing_is_passed_over(modules: list[nn.Module], adapter: Any, read: set[object]) -> None:
    """The blocks call no module inside the layer. The attention function runs a head's adapter itself."""
    names = [adapter] if isinstance(adapter, str) else getattr(adapter, "names", ())
    for module in modules:
        if dispatch.has_own_forward(module) or not all(map(_is_ours_or_idle, torch_compat.hooks(module))):
            raise Unfused(f"a {type(module).__name__} in it has a hook or a forward of its own, or is offloaded")
        for attribute, named in children(module).items():
            if type(named) is Named and named not in read and attribute != "head_adapter":
                for name in (name for name in names if name in named):
                    raise Unfused(f"it has {served(named, name)[0]}")


_IDLE = {  # by the end of the file's name, and the hook's own
    "models.forward": ("begin_attention",),
    "layers.lora": ("_begin_sharing",),
    "layers.linear": ("_add_to_result",),
    "patch.context": ("leave",),
    "tuners.bottleneck": ("_change_result", "_add_to_residual", "_note_residual", "note_input"),
    "utils.output_capturing": ("output_capturing_hook",),
}


def _is_ours_or_idle(hook: Any) -> bool:
    """Whether the blocks do its work, or it has none unless an adapter or a request that they refuse gives it some."""
    function = getattr(hook, "func", hook)
    file = getattr(function, "__globals__", {}).get("__name__", "")
    own = file.startswith(("peft_kernels.", "transformers.")) and _IDLE.get(".".join(file.split(".")[-2:]), ())
    return bool(own) and function.__name__ in own
