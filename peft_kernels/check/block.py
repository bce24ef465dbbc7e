"""One block of a fused layer as a problem: its plan, with random tensors of the shapes and dtypes that it names."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops.blocks import reference
from peft_kernels.ops.blocks.after_attention import after_attention
from peft_kernels.ops.blocks.before_attention import before_attention
from peft_kernels.ops.blocks.plan import AfterAttention, BeforeAttention, Weights

BATCH = 2


@dataclass(frozen=True)
class Block:
    op: ClassVar[str] = "a fused layer"

    name: str
    plan: BeforeAttention | AfterAttention
    tensors: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]  # each one's kind, shape and dtype
    width: int
    length: int = 37

    def _key(self, place: int) -> str:
        """Frozen weights of one size share their values, since in float64 a large model's would take gigabytes."""
        kind, shape, dtype = self.tensors[place]
        return f"weight of {math.prod(shape)} in {dtype}" if kind == "weight" else f"{kind}{place}"

    def inputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        generator, plan, rows = torch.Generator(device).manual_seed(0), self.plan, BATCH * self.length

        def normal(shape: tuple[int, ...], own: torch.dtype, std: float = 1.0, mean: float = 0.0) -> Tensor:
            return torch.empty(shape, device=device, dtype=own).normal_(mean, std, generator=generator)

        found = {"x": normal((rows, self.width), dtype).requires_grad_()}
        if isinstance(plan, AfterAttention):
            attended = self.tensors[plan.output.members[0].weight][1][1]
            found["attended"] = normal((rows, attended), plan.dtype).requires_grad_()
        elif plan.rotary is not None:
            found |= {name: normal((self.length, plan.head_size), dtype, 0.7) for name in ("cos", "sin")}
        for place, (kind, shape, own) in enumerate(self.tensors):
            if (key := self._key(place)) not in found:
                std = (self.width if kind == "weight" else shape[-1]) ** -0.5 if len(shape) > 1 else 0.3
                found[key] = normal(shape, own, std, float(kind == "norm")).requires_grad_(kind in ("lora", "adapter"))
        return found

    def _smooth(self) -> Any:
        """In float32 an input next to zero may fall on the other side of a ReLU, so GELU stands for that."""
        plan = self.plan
        if isinstance(plan, BeforeAttention) or plan.dtype != torch.float32:
            return plan
        if plan.adapter is not None and plan.adapter.activation == "relu":
            plan = plan._replace(adapter=plan.adapter._replace(activation="gelu"))
        return plan._replace(activation="gelu") if plan.activation == "relu" else plan

    def run(self, inputs: dict[str, Tensor], backend: str) -> dict[str, Tensor]:
        tensors = (*(inputs[self._key(place)].view(own[1]) for place, own in enumerate(self.tensors)), None)
        plan, x, weights = self._smooth(), inputs["x"], Weights(tensors)
        seeds, padded = iter(rng.draw_seeds(x.device, plan.seeds)), x.view(BATCH, self.length, -1)
        if isinstance(plan, AfterAttention):
            if backend == "reference":
                return {"out": reference.after_attention(plan, tensors, inputs["attended"], x, seeds)}
            return {"out": after_attention(plan, backend, weights, inputs["attended"], padded, seeds)[0].flatten(0, 1)}
        rotation = (inputs["cos"], inputs["sin"]) if "cos" in inputs else None
        if backend == "reference":
            *heads, residual = *reference.before_attention(plan, tensors, x, BATCH, rotation, seeds), padded
        else:
            *heads, residual = before_attention(plan, backend, weights, padded, rotation, seeds)
        return dict(zip("qkv", heads, strict=True)) | {"residual": 2 * residual}  # whose gradient is then a new tensor
