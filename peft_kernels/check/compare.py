"""The tolerance rule, which is FlashAttention's.

Against float64, an output may have twice the error of plain PyTorch in the same dtype, and a gradient
three times. Errors are the largest absolute difference.

Plain PyTorch can be lucky on a small tensor, so its error counts as at least one rounding of the largest
value. Float32 has no wider type to sum in, so there the order of a sum shows, and the floor is four
roundings; with one, PyTorch's own fused attention breaks the rule on several random inputs in a hundred.
Where TF32 is allowed, the floor is one of its roundings: plain PyTorch may use it or not, as it finds quicker.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from peft_kernels.backends import trust
from peft_kernels.check.problems import Inputs, Problem

OUTPUT_FACTOR, GRADIENT_FACTOR = 2, 3
SUMMING_ERROR = 4 * torch.finfo(torch.float32).eps
TF32_ERROR = 2.0**-10

Run = Callable[[Inputs, str], dict[str, Tensor]]


@dataclass(frozen=True)
class Verdict:
    tensor: str  # an output's name, or "d_" and an argument's
    error: float
    plain_error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # False for NaN

    @property
    def share(self) -> float:
        """How much of the allowance is used."""
        if not self.allowed:
            return 0.0 if self.passed else float("inf")
        return self.error / self.allowed if self.error == self.error else float("inf")


def _seed(device: torch.device) -> None:
    """That device's generator alone: `torch.manual_seed` would reach those that are not put back."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(0)
    else:
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(0).get_state(), device)


def evaluate(run: Run, inputs: Inputs, backend: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """Outputs and gradients, under a fixed dropout seed and fixed incoming gradients that `dtype` can hold."""
    device = next(iter(inputs.values())).device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        _seed(device)
        outputs = run(inputs, backend)
    generator = torch.Generator().manual_seed(1)
    incoming = {out: torch.randn(out.shape, generator=generator).to(dtype).to(out) for out in outputs.values()}
    roots = [out for out in incoming if out.requires_grad]
    leaves = {f"d_{name}": tensor for name, tensor in inputs.items() if tensor.requires_grad}
    grads = torch.autograd.grad(roots, list(leaves.values()), [incoming[out] for out in roots]) if leaves else ()
    return {name: tensor.detach() for name, tensor in outputs.items()} | dict(zip(leaves, grads, strict=True))


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _in_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


def least_error(dtype: torch.dtype, on_gpu: bool) -> float:
    """Relative to the largest value, under the precision that is in force."""
    return max(torch.finfo(dtype).eps, TF32_ERROR if on_gpu and trust.allows_tf32() else SUMMING_ERROR)


def compare_run(run: Run, inputs: Inputs, backend: str) -> list[Verdict]:
    """Judge every output and gradient of `run` on a backend. The first input gives the dtype."""
    dtype = next(iter(inputs.values())).dtype
    ours, plain = evaluate(run, inputs, backend, dtype), evaluate(run, inputs, "reference", dtype)
    exact = evaluate(run, {name: _in_float64(tensor) for name, tensor in inputs.items()}, "reference", dtype)
    verdicts = []
    for name, truth in exact.items():
        alike = ours[name].shape == plain[name].shape and ours[name].dtype == plain[name].dtype
        error = _largest(ours[name].double() - truth) if alike else float("inf")
        plain_error = _largest(plain[name].double() - truth)
        floor = least_error(plain[name].dtype, truth.is_cuda or backend == "triton") * (_largest(truth) or 1.0)
        factor = GRADIENT_FACTOR if name.startswith("d_") else OUTPUT_FACTOR
        verdicts.append(Verdict(name, error, plain_error, factor * max(plain_error, floor)))
    return verdicts


def compare(problem: Problem, backend: str, device: torch.device, dtype: torch.dtype) -> list[Verdict]:
    """The cuda backend has no gradients."""
    inputs = problem.inputs(device, dtype)
    return compare_run(
        problem.run, {n: t.detach() for n, t in inputs.items()} if backend == "cuda" else inputs, backend
    )
