"""How far a discovered model can be unpadded: module by module, or in whole layers. It gets the most that verifies."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.spec import probe
from peft_kernels.models.spec.discovery.examples import token_ids
from peft_kernels.models.spec.discovery.trace import tensors_in
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.ops.linear_cross_entropy.call import IGNORED

if TYPE_CHECKING:
    from peft_kernels.models.spec.heads import Head

ROUTER = "output_router_logits"
MIXES = "in a probe, padded positions changed its results at real ones"
Results = dict[str, Tensor]


def has_router(model: PreTrainedModel) -> bool:
    return hasattr(model.config.get_text_config(), ROUTER)


def _cached(output: Arguments, real: Tensor) -> Results:
    """A sliding window keeps the last positions alone."""
    caches = [cache for cache in output.values() if isinstance(cache, Cache)]
    parts = [getattr(cache, f"{kind}_attention_cache", cache) for cache in caches for kind in ("self", "cross")]
    kept = (t for part in parts for layer in part.layers for t in (layer.keys, layer.values) if t is not None)
    return {f"cache {i}": t.transpose(1, 2)[real[:, -t.shape[2] :]] for i, t in enumerate(kept) if t.dim() == 4}


def results(model: PreTrainedModel, inputs: Arguments, real: Tensor, gradient: bool = False) -> Results:
    """At real positions: the last stack's states, the logits and the cache; and the embeddings' gradient."""
    spec, states, zero = ModelSpec(model), list[Tensor](), torch.zeros(*real.shape, 1, requires_grad=gradient)

    def nudged(table: nn.Module, args: object, embedded: Tensor) -> Tensor | None:
        """Not equally in all features, which a LayerNorm would undo."""
        return embedded + zero * probe.values(embedded.shape[-1]) if gradient else None

    with (
        spec.stacks[-1].module.register_forward_hook(lambda *call: states.append(next(tensors_in(call[2])))),
        model.get_input_embeddings().register_forward_hook(nudged),
    ):
        output = model(**inputs, return_dict=True)
    found = {name: t for name, t in output.items() if name.endswith(("logits", "aux_loss")) and isinstance(t, Tensor)}
    found = {name: t[real] if t.dim() == 3 else t for name, t in (found | {"states": states[-1]}).items()}
    if gradient and found["states"].requires_grad:
        weighted = found["states"] * probe.values(*found["states"].shape)
        found["gradient"] = torch.autograd.grad(weighted.sum(), zero)[0][real]
    return found | (_cached(output, real) if inputs.get("use_cache") else {})


def same(found: Results, expected: Results) -> bool:
    """A gradient has been rounded twice as often, through weights that are not made to damp that."""
    shares = {name: 1e-2 if name == "gradient" else 1e-4 for name in expected}
    return all(name in found and probe.agree(found[name], expected[name], share) for name, share in shares.items())


def _with_holes(model: PreTrainedModel, head: "Head", inputs: Arguments) -> tuple[Arguments, Tensor]:
    """Padding on the left, unless the head reads the first token, and between tokens."""
    real = torch.tensor([[head.pooled == "first", 0, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1, 0]]).bool()
    changed = {"input_ids": token_ids(model.config, real), "attention_mask": real.long()}
    changed |= {f"decoder_{name}": t for name, t in changed.items() if f"decoder_{name}" in inputs}
    if head.token_wise:  # or a loss of the caller's might read the position before a token
        changed["labels"] = torch.full(real.shape, IGNORED).index_fill(1, torch.tensor(5), 0)
    return inputs | changed, real


def highest(
    stub: Callable[["Head"], PreTrainedModel], plain: PreTrainedModel, head: "Head", inputs: Arguments
) -> "Head":
    real, expected = inputs["attention_mask"].bool(), dict[str, Results]()
    real = real.flatten(0, -2)
    calls = {"right": (inputs, real), "holes": _with_holes(plain, head, inputs)}
    calls |= {"router": (inputs | {ROUTER: True}, real)} if has_router(plain) else {}
    calls |= {"cache": (inputs | {"use_cache": True}, real)} if "use_cache" in inputs else {}

    def agrees(model: PreTrainedModel, call: str) -> bool:
        try:
            if call not in expected:
                expected[call] = results(plain, *calls[call], call == "right")
            found = results(model, *calls[call], call == "right")
        except Exception:  # code that cannot take packed rows
            return False
        packed = any("ran packed" in line for line in model.last_call)
        return packed and same(found, expected[call])

    by_module = stub(head._replace(whole_layers=False))
    if not agrees(by_module, "right"):
        return head._replace(fallback=MIXES)
    passed = [call for call in calls if call in ("right", "cache") or agrees(by_module, call)]
    head = head._replace(any_side="holes" in passed, router="router" in passed or "router" not in calls)
    if not all(getattr(stack.entry, "packs_layers", False) for stack in ModelSpec(plain).stacks):
        return head._replace(whole_layers=False)
    whole = stub(head)
    return head._replace(whole_layers=all(agrees(whole, call) for call in passed))
