"""Counting what a GPU would launch, and the bytes that it would move, without computing.

A launch counts each tensor that it touches once, and twice if it both reads and writes it: what it reads again is
taken to come from the cache. So a count is the least that those launches can move.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from peft_kernels.backends import handles, triton_runtime
from peft_kernels.ops import registration

SMALL = 1 << 14  # elements of a floating-point tensor whose values are still computed
REWRITTEN = {"attention_merge": 3, "attention_merge_grad": 5}  # the argument that a kernel reads and writes
ADDENDS = ("lora_down_grad", "lora_input_grad")  # their second argument is added to their first
UNTOUCHED = {"attention_prefix_grad": (1, 2), "attention_key_grad": (3, 4)}  # given only to share an argument list
FREE = ("empty", "detach", "_unsafe_view", "lift_fresh", "promote_types", "_record_function")
WAITS = ("_local_scalar_dense", "nonzero", "equal", "masked_select")
H100_PROCESSORS = 132


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def size_of(values: Any) -> int:
    tensors = {(t.untyped_storage()._cdata, t.storage_offset()): t for t in _tensors(values)}
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors.values())


def _shapes_only(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result's memory is never touched, and so costs nothing."""
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def to_meta(tensor: Tensor) -> Tensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = meta, tensor
        return meta

    def to_cpu(meta: Tensor) -> Tensor:
        return originals[id(meta)][1] if id(meta) in originals else torch.empty_like(meta, device="cpu")

    args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs | ({"device": "meta"} if "device" in kwargs else {})))
    return tree_map_only(Tensor, to_cpu, func(*args, **kwargs))


class Counter(TorchDispatchMode):
    """Masks, labels and indices get their values, so that padding is found. Large floating-point tensors get none."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[str, int]] = []  # each one's name and bytes
        self.waits, self.paused = 0, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        floats = [tensor for tensor in _tensors((args, kwargs)) if tensor.is_cpu and tensor.is_floating_point()]
        skips = not func.is_view and any(t.numel() > SMALL or "flash_attention" in name for t in floats)
        result = _shapes_only(func, args, kwargs) if skips else func(*args, **kwargs)
        if not (self.paused or func.is_view or any(word in name for word in FREE)):
            self.waits += name.startswith(WAITS)
            read = args[1:] if name.startswith(("copy_", "zero_", "fill_", "new_", "zeros_like")) else args
            self.launches.append((name, size_of(read) + size_of(result)))
        return result

    def kernel(self, name: str, *args: Any, **kwargs: Any) -> None:
        rewritten = args[REWRITTEN[name]] if name in REWRITTEN else args[-2] if kwargs.get("ADDS") else None
        if name in ADDENDS:  # counted apart, since it may be the tensor that is written
            rewritten, args = args[1], (args[0], *args[2:])
        touched = [value for place, value in enumerate(args) if place not in UNTOUCHED.get(name, ())]
        self.launches.append((name, size_of(touched) + size_of(rewritten)))

    def on_the_host(self, function: Callable[..., Any], waits: int = 0) -> Callable[..., Any]:
        """For code whose tensors lie on the CPU even beside a GPU."""

        @functools.wraps(function)
        def uncounted(*args: Any, **kwargs: Any) -> Any:
            self.waits += waits
            with mock.patch.object(self, "paused", True):
                return function(*args, **kwargs)

        return uncounted


def _flash(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0, is_causal: bool = False,
    **options: Any,
) -> Tensor:  # fmt: skip
    """Off a GPU SDPA may be taken apart, where a GPU has one kernel."""
    if torch.is_autocast_enabled("cpu"):
        q, k, v = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (q, k, v))
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal)[0]


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if p and training else x


@contextlib.contextmanager
def counting(through_the_driver: bool) -> Iterator[Counter]:
    """As an H100 would launch. Enter the counter around the work."""
    counter, launch = Counter(), handles.launch

    def counted(kernel: Any, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> None:
        counter.kernel(kernel.__name__, *args, **kwargs)
        if through_the_driver:
            launch(kernel, grid, *args, **kwargs)

    with (
        mock.patch.object(handles, "launch", counted),
        mock.patch.object(triton_runtime, "PROCESSORS_WITHOUT_A_GPU", H100_PROCESSORS),
        mock.patch.object(registration, "_needs_dispatcher", lambda args: False),
        mock.patch.multiple(F, scaled_dot_product_attention=_flash, dropout=_dropout),
    ):
        yield counter
