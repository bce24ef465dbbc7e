"""A whole training step down the GPU path, on CPU tensors and a stub driver, beside peft and Liger-Kernel."""

import collections
import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.runtime.jit import KernelInterface

from peft_kernels.backends import choice, tracing, trust
from peft_kernels.bench import gpu_cases, gpu_steps, launches, timing, varlen_on_cpu
from peft_kernels.bench.gpu_cases import CONTENDERS, OURS, PEFT, GpuStep, Prepare
from peft_kernels.bench.stub_driver import stub_driver
from peft_kernels.models.batch import packing, plan, positions
from peft_kernels.models.layers import blocks, lm_head
from peft_kernels.models.patch.state import ModelState
from peft_kernels.ops import products
from peft_kernels.ops.linear_cross_entropy import api as loss_api
from peft_kernels.ops.linear_cross_entropy import library as loss_library
from peft_kernels.ops.prefix_attention import vendor

CPU, DTYPE, TARGET = torch.device("cpu"), torch.bfloat16, "sm_90"
MOST_LAUNCHES, HOST_SPEEDUP = {"llama": 60, "roberta": 32}, 1.5  # the targets: for a layer, and over peft's host
_LIGER_REWRITES = {  # the arguments that a kernel of Liger's both reads and writes
    "_triton_rope": (0, 2), "_swiglu_backward_kernel": (1, 2), "_rms_norm_backward_kernel": (2,),
    "liger_cross_entropy_kernel": (0,),
}  # fmt: skip


def _layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """As under a GPU's autocast."""
    if torch.is_autocast_enabled("cpu"):
        x, weight, bias = (tensor if tensor is None else tensor.float() for tensor in (x, weight, bias))
    return torch.layer_norm(x, shape, weight, bias, eps)


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """`auto` makes a GPU's choices for CPU tensors. Triton then needs its interpreter, or the stub driver."""
    with (
        mock.patch.dict(choice._FASTEST, cpu="triton"),
        mock.patch.dict(vendor.DEFAULTS, cpu=vendor.DEFAULTS["cuda"]),
        mock.patch.dict(loss_library.CHUNK, cpu=loss_library.CHUNK["cuda"]),
        mock.patch.object(products, "may_take", lambda dtype: False),
        mock.patch.object(blocks, "NORMS_KEEP_DTYPE", ()),
        mock.patch.multiple(packing, CHECKED_AT_ONCE=(), GPUS=("cpu",)),
        varlen_on_cpu.registered(),
        mock.patch.object(F, "layer_norm", _layer_norm),
    ):
        yield


@contextlib.contextmanager
def _compilations(compiles: bool) -> Iterator[set[tuple[str, str]]]:
    """Collects each kernel that Triton is asked for. The checks at first use launch theirs, and judge nothing."""
    found: set[tuple[str, str]] = set()

    def note(*, fn: Any, key: str, **_: Any) -> bool:
        found.add((fn.name, key))
        return not compiles

    def unjudged(*key: Any, probe: Any = trust.probe) -> None:
        with launches.Counter():
            probe(*key)

    with (
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note),
        # The padding guard runs too, on gradients that nothing computed.
        mock.patch.object(ModelState, "padding_read", property(lambda _: None, lambda *_: None), create=True),
        mock.patch.multiple(trust, CHECKED_DEVICES=("cpu",), verdicts={}, probe=unjudged),
    ):
        yield found


def _counting_liger(counter: launches.Counter) -> contextlib.AbstractContextManager[object]:
    """Its kernels are launched through the JIT, and not by our handles."""

    def counted(kernel: Any, grid: Any, launcher: Any = KernelInterface.__getitem__) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            values = [*args, *kwargs.values()]
            rewritten = [values[place] for place in _LIGER_REWRITES.get(kernel.__name__, ())]
            counter.launches.append((kernel.__name__, launches.size_of(values) + launches.size_of(rewritten)))
            return launcher(kernel, grid)(*args, **kwargs)

        return launch if kernel.__module__.startswith("liger_kernel.") else launcher(kernel, grid)

    return mock.patch.object(KernelInterface, "__getitem__", counted)


@contextlib.contextmanager
def _counting() -> Iterator[launches.Counter]:
    with launches.counting(through_the_driver=True) as counter, contextlib.ExitStack() as stack:
        for module, name, waits in (
            (positions, "on_the_host", 1),
            (plan, "unpad", 0),
            (lm_head, "plan_loss", 0),
            (packing.Packing, "__init__", 0),
            (loss_api, "check_each", 0),  # on a GPU it asserts there
        ):
            stack.enter_context(mock.patch.object(module, name, counter.on_the_host(getattr(module, name), waits)))
        with _counting_liger(counter), counter:
            yield counter


def counts(case: GpuStep, prepare: Prepare, compiles: bool = True) -> dict[str, Any]:
    """Of the second step, at real sizes, and the kernels of the first. Any fallback raises.

    Without `compiles`, kernels are only bound to their arguments, which is enough to count them.
    """
    [batch] = gpu_cases.batches(gpu_cases.examples(case, 1), 1, CPU)
    with as_on_a_gpu():
        model = prepare(case, gpu_cases.base_of(case, CPU, DTYPE))
    with as_on_a_gpu(), stub_driver(TARGET, fresh=True), _compilations(compiles) as kernels, _counting() as counter:
        step = gpu_steps.training(model, [batch], DTYPE if case.autocast else None)
        is_peer = prepare in (CONTENDERS[PEFT], gpu_cases.peer_with_liger)
        with contextlib.nullcontext() if is_peer else gpu_steps.without_fallback(model):
            step()
            compiled, counter.launches, counter.waits = len(kernels), [], 0
            with mock.patch.object(torch.optim.AdamW, "step", counter.on_the_host(torch.optim.AdamW.step)):
                step()
    layers = gpu_cases.config_of(case).num_hidden_layers
    return {
        "launches_a_layer": len(counter.launches) / layers,
        "bytes_a_layer": sum(size for _, size in counter.launches) / layers,
        "waits": counter.waits,
        "kernels_compiled": compiled,
        "kernels_compiled_later": len(kernels) - compiled,
        "launches": dict(collections.Counter(name for name, _ in counter.launches).most_common()),
    }


def host_ms(case: GpuStep, rounds: int) -> dict[str, float]:
    """Of a step of the same model 32 wide, on two short rows and one thread, where the host is all that takes time."""
    case, (contenders, _) = replace(case, narrow=True), gpu_cases.contenders(case)
    batches = gpu_cases.batches(gpu_cases.examples(case, 1), 1, CPU)
    with as_on_a_gpu(), stub_driver(TARGET), _compilations(True), timing.one_thread():
        models = {name: prepare(case, gpu_cases.base_of(case, CPU, DTYPE)) for name, prepare in contenders.items()}
        autocast = DTYPE if case.autocast else None
        steps = {name: gpu_steps.training(model, batches, autocast) for name, model in models.items()}
        steps[OURS]()  # with the checks at first use, which need the kernel's own results
        with varlen_on_cpu.at_the_cost_of_sdpa():
            for _ in range(tracing.REPEATS):  # as in any run of training, every block then has its trace
                steps[OURS]()
            times = timing.interleave(steps, CPU, rounds)
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def run(case: GpuStep, rounds: int) -> dict[str, Any]:
    """The targets concern ours. The host's is over peft; `host_speedup_over_faster` is over the faster peer."""
    host, (contenders, absent) = host_ms(case, rounds), gpu_cases.contenders(case)
    found = {name: counts(case, prepare) | {"host_ms": host[name]} for name, prepare in contenders.items()}
    most, speedup = MOST_LAUNCHES[gpu_cases.config_of(case).model_type], host[PEFT] / host[OURS]
    met = {"launches_a_layer": found[OURS]["launches_a_layer"] <= most, "host_speedup": speedup >= HOST_SPEEDUP}
    return {
        "name": case.name,
        "contenders": found,
        "absent": absent,
        "host_speedup": speedup,
        "host_speedup_over_faster": min(ms for name, ms in host.items() if name != OURS) / host[OURS],
        "targets": {"launches_a_layer": most, "host_speedup": HOST_SPEEDUP},
        "missed": [name for name, passed in met.items() if not passed],
    }
