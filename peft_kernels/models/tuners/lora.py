"""LoRA and DoRA, on single matrices. `layers/linear.py` runs it."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import nn

from peft_kernels.methods import Delta, HyperGrid, Primitive
from peft_kernels.models.adapters.registry import running
from peft_kernels.models.layers import dequantise, linear
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import LINEARS, shape_of
from peft_kernels.models.tuners.base import Addition, Site, Tuner, hosts, places, tuner_of
from peft_kernels.nn import LoRAUpdate


def _targeted(spec: ModelSpec, delta: Delta, in_scope: list[nn.Module]) -> Iterator[nn.Module]:
    """A name is looked for among the layers' matrices, and failing that in the rest of the model."""
    in_layers = {matrix for place in spec.places for matrix in place.matrices}
    rest = [m for m in spec.paths if isinstance(m, LINEARS) and m not in in_layers and not delta.is_limited]
    for target in delta.targets or ():
        found = [[m for m in some if f".{spec.paths[m]}".endswith(f".{target}")] for some in (in_scope, rest)]
        if not any(found):
            names = ", ".join(dict.fromkeys(spec.paths[matrix].rpartition(".")[2] for matrix in in_scope))
            raise ValueError(f"the target {target!r} matches no linear layer; the layers' matrices are {names}")
        yield from found[0] or found[1]


class LoraTuner(Tuner[Delta]):
    method, form = Delta, "lora"

    def sites(self, spec: ModelSpec, method: Delta) -> Iterator[Site]:
        found = places(spec, method, method.site)
        matrices = [matrix for place in found for matrix in place.matrices]
        if method.site == "attention":  # q and v, or the matrix that holds them
            matrices = [place.at(path) for place in found for path in (*place.inputs[:1], *place.inputs[-1:])]
        elif method.targets is not None:
            matrices = list(_targeted(spec, method, matrices))
        if not matrices:
            raise ValueError(
                f"{method} needs an attention's projections, which this family's description does not name"
            )
        options = {name: getattr(method, name) for name in ("rank", "scale", "dropout", "init", "dora")}
        for matrix in dict.fromkeys(matrices):
            if not isinstance(matrix, LINEARS):
                raise ValueError(f"{method} needs a linear layer, but {spec.paths[matrix]} is a {type(matrix)}")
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
            update.reset_magnitude(dequantise.dequantised(host) if dequantise.bits_of(host) else linear.weight_of(host))

    def patch(self, spec: ModelSpec) -> None:
        for host in hosts(spec, "lora"):
            linear.adapt_layer(host)
            if any(method.dora for method, _ in running(host, "lora")):
                dequantise.keep_layout(host)

    def mixes(self, method: Delta) -> bool:
        return not method.dora
