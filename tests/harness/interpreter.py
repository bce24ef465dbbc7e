"""Makes Triton's interpreter tell the truth: real bfloat16 and TF32, checked addresses, and programs in any order."""

import random

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


class Launch:
    """The memory that the running kernel may touch, and what each of its programs has stored."""

    current = None
    names = []  # noqa: RUF012  (of every kernel launched so far)

    def __init__(self, arguments):
        self.extents = set(self._extents(arguments))
        self.stores = []
        self.order = None
        self.program = 0

    def _extents(self, value):
        if isinstance(value, torch.Tensor) and value.numel():
            span = 1 + sum((n - 1) * stride for n, stride in zip(value.shape, value.stride(), strict=True))
            yield value.data_ptr(), value.data_ptr() + span * value.element_size()
        elif isinstance(value, (tuple, list)):
            for item in value:
                yield from self._extents(item)

    def live(self, pointers, mask, action):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high < end for start, end in self.extents), f"{action} out of bounds"
        return addresses

    def check_for_races(self):
        by_program = {}
        for program, addresses in self.stores:
            by_program.setdefault(program, []).append(addresses)
        if by_program:
            written = np.concatenate([np.unique(np.concatenate(parts)) for parts in by_program.values()])
            assert np.unique(written).size == written.size, "two programs store to one address"


def _wrap(owner, name):
    def decorate(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return decorate


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32), tl.float32)


def _truncated(handle):
    """As a GPU's tensor cores read float32 under TF32."""
    if handle.dtype.scalar != tl.float32:
        return _widen(handle)
    return TensorHandle((handle.data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32), tl.float32)


def _narrow(handle):
    rounded = torch.from_numpy(np.array(handle.data, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _install_precisions():
    @_wrap(InterpreterBuilder, "create_dot")
    def _(original, self, a, b, total, precision, *rest):
        a, b = (_truncated(h) if precision.name == "TF32" else _widen(h) for h in (a, b))
        return original(self, a, b, total, precision, *rest)

    @_wrap(InterpreterBuilder, "cast_impl")
    def _(original, self, source, to):
        return _narrow(_widen(source)) if to.scalar == tl.bfloat16 else original(self, _widen(source), to)

    @_wrap(InterpreterBuilder, "binary_op")
    def _(original, self, left, right, op):
        result = original(self, _widen(left), _widen(right), op)
        return _narrow(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result


def _install_memory_checks():
    @_wrap(InterpreterBuilder, "create_masked_load")
    def _(original, self, pointers, mask, other, *rest):
        Launch.current.live(pointers, mask, "load")
        assert other is not None or mask.data.all(), "a masked load without `other` reads anything on a GPU"
        return original(self, pointers, mask, other, *rest)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def _(original, self, pointers, value, mask, *rest):
        Launch.current.stores.append((Launch.current.program, Launch.current.live(pointers, mask, "store")))
        return original(self, pointers, value, mask, *rest)

    @_wrap(InterpreterBuilder, "create_atomic_rmw")
    def _(original, self, op, pointers, value, mask, *rest):
        Launch.current.live(pointers, mask, "atomic")
        return original(self, op, pointers, value, mask, *rest)


def _install_launches():
    @_wrap(GridExecutor, "__call__")
    def _(original, self, *args, **kwargs):
        Launch.names.append(self.fn.__name__)
        Launch.current = Launch([args, list(kwargs.values())])
        patched.clear()
        with np.errstate(all="ignore"):  # lanes that are masked off may overflow
            original(self, *args, **kwargs)
        Launch.current.check_for_races()

    @_wrap(InterpreterBuilder, "set_grid_idx")
    def _(original, self, *index):
        launch = Launch.current
        if launch.order is None:
            launch.order = list(np.ndindex(*self.grid_dim))
            random.Random(0).shuffle(launch.order)
        launch.program += 1
        original(self, *launch.order[launch.program - 1])

    # The interpreter patches the language again at every call of a helper, which is most of its time.
    patched = set()

    @_wrap(interpreter, "_patch_lang")
    def _(original, fn):
        if fn.__module__ in patched:
            return None
        patched.add(fn.__module__)
        return original(fn)


def install():
    _install_precisions()
    _install_memory_checks()
    _install_launches()
