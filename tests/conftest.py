"""`target` runs a test on every kernel backend that this process has, and fails it if no kernel ran.

Under TRITON_INTERPRET=1 that is Triton on CPU tensors. Otherwise it is the cpu backend on each of the
machine's instruction sets, and Triton on the GPU where there is one.
"""

import os
import random
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import peft_kernels as pk
from peft_kernels.backends import native, tracing, trust
from peft_kernels.ops import products

collect_ignore = ["checkpoint/saved"]  # its scripts run in environments of their own
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
LANE = os.environ.get("PEFT_KERNELS_LANE", "native")  # the Makefile sets it
SAMPLES = {
    "native": None,
    "interpreter": 2,
    "oldest": 1,
    "sanitizers": 12,
    "arm": 12,
}  # cases of each test that `make test` runs

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws from the numbers in whichever of our modules are imported, which no seed fixes.
providers._get_local_constants = providers.Constants

os.environ["PEFT_KERNELS_TUNING"] = os.devnull  # what a developer has tuned stays out

if LANE == "arm":
    from harness import emulator

    emulator.install()

LANES = {"gpu": pytest.mark.gpu, "interpreter": pytest.mark.interpreter}  # by target
if INTERPRETED:
    from harness import interpreter

    interpreter.install()
    TARGETS = ["interpreter"]
else:
    TARGETS = [*native.instruction_sets(), *(["gpu"] if torch.cuda.is_available() else [])]

if os.environ.get("PEFT_KERNELS_SANITIZE") == "1":
    assert b"__asan_report" in Path(native.extension().__file__).read_bytes(), (
        "the sanitized build is not the one loaded"
    )

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)


@dataclass
class Target:
    name: str
    backend: str
    device: torch.device
    launched: list = field(default_factory=list)  # the kernels' names

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, device=self.device, dtype=dtype, requires_grad=True)


def _watch_extension(target, monkeypatch):
    monkeypatch.setenv(native.ISA_VARIABLE, target.name)
    for name in (name for name in dir(native.extension()) if name.endswith(("ward", "product", "through", "_grad"))):

        def kernel(instruction_set, *args, name=name, original=getattr(native.extension(), name)):  # noqa: B008
            assert instruction_set == target.name
            target.launched.append(name)
            original(instruction_set, *args)

        monkeypatch.setattr(native.extension(), name, kernel)


def _watch_triton(target, monkeypatch):
    from peft_kernels.backends import handles

    def launch(kernel, *args, original=handles.launch, **constants):
        target.launched.append(kernel.__name__)
        original(kernel, *args, **constants)

    monkeypatch.setattr(handles, "launch", launch)


@pytest.fixture(params=[pytest.param(name, marks=LANES.get(name, ())) for name in TARGETS])
def target(request, monkeypatch):
    backend = "triton" if request.param in ("interpreter", "gpu") else "cpu"
    target = Target(request.param, backend, torch.device("cuda:0" if request.param == "gpu" else "cpu"))
    (_watch_triton if backend == "triton" else _watch_extension)(target, monkeypatch)
    if target.name == "gpu":  # its launches would be counted, and test_trust.py runs its cases
        monkeypatch.setattr(trust, "CHECKED_DEVICES", ())
    with pk.use_backend(backend):
        yield target
    assert target.launched or request.node.get_closest_marker("may_launch_nothing"), "no kernel ran"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_traces():
    """One would go on calling what another test had patched."""
    tracing.seen.clear()


@pytest.fixture
def poisoned_memory(monkeypatch):
    """New tensors start as NaN, so an element that no kernel writes cannot pass by luck."""

    def poison(allocate):
        def allocate_nan(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(float("nan")) if tensor.is_floating_point() else tensor

        return allocate_nan

    for owner, name in ((torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided"), (torch, "empty_like")):
        monkeypatch.setattr(owner, name, poison(getattr(owner, name)))


@pytest.fixture
def our_products(monkeypatch):
    monkeypatch.setattr(products, "may_take", lambda dtype: True)
    monkeypatch.setattr(products, "takes", lambda rows, weight, rounds=True: True)


@pytest.fixture
def threads():
    """`threads(n)` sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def _is_for_its_target(item):
    """A test marked `on(...)` is for those targets alone; "cpu" stands for the best instruction set."""
    marker, name = item.get_closest_marker("on"), getattr(item, "callspec", None) and item.callspec.params.get("target")
    return marker is None or name in marker.args or ("cpu" in marker.args and name == native.instruction_sets()[0])


def _leave_to_test_all(items):
    """`make test` runs a sample of each test's cases on each target, the same ones every time."""
    groups = {}
    for item in items:
        count = SAMPLES[LANE]
        if marker := item.get_closest_marker("sample"):
            count = marker.kwargs.get(LANE, min(filter(None, (*marker.args, count)), default=None))
        if count is not None and not item.get_closest_marker("exhaustive"):
            key = item.nodeid.partition("[")[0], hasattr(item, "callspec") and item.callspec.params.get("target"), count
            groups.setdefault(key, []).append(item)
    for (name, _, count), group in groups.items():
        for item in random.Random(name).sample(group, max(len(group) - count, 0)):
            item.add_marker("exhaustive")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    items[:] = filter(_is_for_its_target, items)
    _leave_to_test_all(items)
