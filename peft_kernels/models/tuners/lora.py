"""LoRA and DoRA, on single matrices. `layers/linear.py` runs it."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import nn

from peft_kernels.methods import Delta, HyperGrid, Primitive
from peft_kernels.methods.scope import Scope
from peft_kernels.models.adapters.registry import base_modules, running
from peft_kernels.models.layers import dequantise, linear
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import LINEARS, has_own_code, shape_of
from peft_kernels.models.spec.weight_readers import is_read_directly
from peft_kernels.models.tuners.base import Addition, Site, Tuner, all_matrices, hosts, places, tuner_of
from peft_kernels.nn import LoRAUpdate


def _targeted(spec: ModelSpec, delta: Delta, in_scope: list[nn.Module]) -> Iterator[nn.Module]:
    """A name is looked for among the layers' matrices, and failing that in the rest of the model."""
    in_layers = set(all_matrices(spec, Scope()))
    rest = [m for m in spec.paths if isinstance(m, LINEARS) and m not in in_layers and not delta.is_limited]
    for target in delta.targets or ():
        found = [[m for m in some if f".{spec.paths[m]}".endswith(f".{target}")] for some in (in_scope, rest)]
        if not any(found):
            names = ", ".join(dict.fromkeys(spec.paths[matrix].rpartition(".")[2] for matrix in in_scope))
            raise ValueError(f"the target {target!r} matches no linear layer; the layers' matrices are {names}")
        yield from found[0] or found[1]


def _fault(spec: ModelSpec, matrix: nn.Module) -> str | None:
    if is_read_directly(spec.model, spec.paths[matrix]):
        return "whose weight the model reads without calling it"
    unprobed = has_own_code(matrix) and all(matrix is not own for s in spec.stacks for _, own in spec.matrices(s))
    return f"a {type(matrix).__name__}, which does more than multiply" if unprobed else None


class LoraTuner(Tuner[Delta]):
    method, form = Delta, "lora"

    def sites(self, spec: ModelSpec, method: Delta) -> Iterator[Site]:
        found = places(spec, method, method.site)
        matrices = all_matrices(spec, method)
        if method.site == "attention":  # q and v, or the matrix that holds them
            matrices = [place.at(path) for place in found for path in (*place.inputs[:1], *place.inputs[-1:])]
        elif method.site == "ffn":
            inside = {module for place in found for module in place.matrices or base_modules(place.module)}
            matrices = [matrix for matrix in matrices if matrix in inside]
        elif method.targets is not None:
            matrices = list(_targeted(spec, method, matrices))
        if not matrices:
            raise ValueError(
                f"{method} found no linear layer at the site {method.site!r} of {type(spec.model).__name__}"
            )
        options = {name: getattr(method, name) for name in ("rank", "scale", "dropout", "init", "dora")}
        for matrix in dict.fromkeys(matrices):
            if not isinstance(matrix, LINEARS):
                raise ValueError(f"{method} needs a linear layer, but {spec.paths[matrix]} is a {type(matrix)}")
            if spec.is_discovered and matrix not in spec.lm_head and (fault := _fault(spec, matrix)):
                raise ValueError(f"{method} cannot go on {spec.paths[matrix]}, {fault}")
            yield Site(matrix, "lora", partial(LoRAUpdate, *reversed(shape_of(matrix)), **options))

    def check(self, spec: ModelSpec, method: Delta, others: Sequence[Primitive]) -> None:
        if not method.dora:
            return
        grids = (other for other in others if isinstance(other, HyperGrid))
        gated = {site.host for grid in grids for site in tuner_of(grid).sites(spec, grid)}
        for matrix in (site.host for site in self.sites(spec, method)):
            faults = {"is on the meta device or offloaded": matrix.weight.is_meta, "HyperGrid gates": matrix in gated}
            if fault := next(filter(faults.get, faults), None) or linear.dora_fault(matrix):
                raise ValueError(f"{method} needs the norm of the weight of {spec.paths[matrix]}, which {fault}")

    def start(self, spec: ModelSpec, method: Delta, additions: Sequence[Addition]) -> None:
        for (host, *_), update, _ in additions if method.dora else ():
            if dequantise.bits_of(host):
                update.reset_magnitude(dequantise.packed(host, update.down.data) or dequantise.dequantised(host))
            else:
                update.reset_magnitude(linear.weight_of(host))

    def patch(self, spec: ModelSpec) -> None:
        for host in hosts(spec, "lora"):
            linear.adapt_layer(host)
            if any(method.dora for method, _ in running(host, "lora")):
                dequantise.keep_layout(host)

    def mixes(self, method: Delta) -> bool:
        return not method.dora
