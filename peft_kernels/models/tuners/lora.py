"""LoRA, on single matrices. `layers/linear.py` runs it."""

from collections.abc import Iterator
from functools import partial

from torch import nn

from peft_kernels.methods import Delta
from peft_kernels.models.layers import linear
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import LINEARS, shape_of
from peft_kernels.models.tuners.base import Site, Tuner, hosts, places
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
        options = {name: getattr(method, name) for name in ("rank", "scale", "dropout", "init")}
        for matrix in dict.fromkeys(matrices):
            if not isinstance(matrix, LINEARS):
                raise ValueError(f"{method} needs a linear layer, but {spec.paths[matrix]} is a {type(matrix)}")
            yield Site(matrix, "lora", partial(LoRAUpdate, *reversed(shape_of(matrix)), **options))

    def patch(self, spec: ModelSpec) -> None:
        for host in hosts(spec, "lora"):
            linear.adapt_layer(host)

    def mixes(self, method: Delta) -> bool:
        return True
