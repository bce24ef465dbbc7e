"""Launching by a cached handle, on the stub driver."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from peft_kernels.backends import tracing
from peft_kernels.backends.compiling import start
from peft_kernels.bench import stub_driver as stub
from peft_kernels.ops import traced

pytestmark = [pytest.mark.oldest, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]
X = torch.zeros(64)


@triton.jit
def fill(p_out, p_value, count, BLOCK: tl.constexpr, SIGN: tl.constexpr = 1):
    value = 0.0 if p_value is None else tl.load(p_value)
    tl.store(p_out + tl.arange(0, BLOCK), SIGN * value, mask=tl.arange(0, BLOCK) < count)


@pytest.fixture
def seen(monkeypatch):
    """The calls of the JIT, and what the driver is asked to launch."""
    seen = SimpleNamespace(bound=[], launches=[])
    monkeypatch.setattr(fill, "pre_run_hooks", [lambda *args, **kwargs: seen.bound.append(args)])

    def launcher(self, source, metadata):
        return lambda *args: seen.launches.append(SimpleNamespace(code=metadata.hash, hooks=args[6:9], args=args))

    monkeypatch.setattr(stub._Driver, "launcher_cls", launcher)
    with stub.stub_driver("sm_90", fresh=True):
        yield seen


def test_a_second_launch_skips_the_jit_and_gives_the_driver_the_same(seen):
    for _ in range(2):
        start(fill, 3, 2)(X, None, 32, BLOCK=64, num_warps=2)
    first, second = (launch.args[:6] + launch.args[9:] for launch in seen.launches)
    assert len(seen.bound) == 1 and first == second and second[:3] == (3, 2, 1)


def test_each_specialisation_has_its_own_handle(seen):
    calls = [
        lambda: start(fill, 1)(X, None, 32, 64),
        lambda: start(fill, 1)(X[1:], None, 32, 64),
        lambda: start(fill, 1)(X.half(), None, 32, 64),
        lambda: start(fill, 1)(X, X, 32, 64),
        lambda: start(fill, 1)(X, None, 1, 64),
        lambda: start(fill, 1)(X, None, 33, 64),
        lambda: start(fill, 1)(X, None, 1 << 32, 64),
        lambda: start(fill, 1)(X, None, 32, 32),
        lambda: start(fill, 1)(X, None, 32, 64, SIGN=2),
        lambda: start(fill, 1)(X, None, 32, 64, num_warps=2),
    ]
    for call in calls * 2:
        call()
    codes = [launch.code for launch in seen.launches]
    assert len(seen.bound) == len(set(codes)) == len(calls) and codes[: len(calls)] == codes[len(calls) :]


def test_another_device_and_amds_pointer_range_have_their_own_handles(seen):
    start(fill, 1)(X, None, 32, 64)
    with stub.stub_driver("gfx942", fresh=True):
        for tensor in (X, torch.empty(1 << 29), X):
            start(fill, 1)(tensor, None, 32, 64)
    assert len(seen.bound) == len({launch.code for launch in seen.launches}) == 3


def test_a_profilers_hook_reaches_the_driver(seen, monkeypatch):
    start(fill, 1)(X, None, 32, 64)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    start(fill, 1)(X, None, 32, 64)
    metadata, enter, _ = seen.launches[1].hooks
    assert len(seen.bound) == 1 and metadata.get()["name"] == "fill" and enter.calls == [print]


def test_a_skipped_compilation_leaves_no_handle(seen, monkeypatch):
    for hook in (lambda **_: True, None):
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)
        start(fill, 1)(X, None, 32, 64)
    assert (len(seen.bound), len(seen.launches)) == (2, 1)


def test_a_kernel_that_does_not_fit_is_refused_again_without_the_jit(seen, monkeypatch):
    monkeypatch.setattr(triton.runtime.driver.active.utils, "load_binary", lambda *args: (1, 1, 0, 0, 32))
    for _ in range(2):
        with pytest.raises(OutOfResources, match="threads"):
            start(fill, 1)(X, None, 32, 64)
    assert (len(seen.bound), seen.launches) == (1, [])


def test_a_run_time_argument_by_keyword_is_refused(seen):
    with pytest.raises(TypeError, match="fill must take its 3 run-time arguments by position"):
        start(fill, 1)(X, None, count=32, BLOCK=64)


def test_a_trace_gives_the_driver_the_same_on_the_current_stream(seen, monkeypatch):
    monkeypatch.setattr(tracing, "REPEATS", 2)
    calls, streams = [], []
    monkeypatch.setattr(stub._Driver, "get_current_stream", lambda self, device: streams[-1])

    def function(value):
        calls.append(value)
        start(fill, 3)(out := value.new_empty(64), value, 32, BLOCK=64)
        return (out,)

    for stream in range(4):
        streams.append(stream)
        [out] = traced.run("triton", "key", function, (value := torch.ones(4),))
    first, *_, last = (launch.args for launch in seen.launches)
    assert len(calls) == 2 and len(seen.launches) == 4
    assert last[3] == 3 and last[9] is out and last[10] is value
    assert first[:3] + first[4:6] + first[11:] == last[:3] + last[4:6] + last[11:]

    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", print)  # a profiler's
    traced.run("triton", "key", function, (value,))
    assert len(calls) == 3 and seen.launches[-1].hooks[1] is print
