"""BitFit: a change to each bias. `layers/linear.py` runs it."""

from collections.abc import Iterator
from functools import partial

from torch import nn

from peft_kernels.methods import BitFit
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.layers import linear
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import shape_of
from peft_kernels.models.tuners.base import Site, Tuner, hosts, places
from peft_kernels.nn.vectors import BiasChange


class BitFitTuner(Tuner[BitFit]):
    method = BitFit

    def sites(self, spec: ModelSpec, method: BitFit) -> Iterator[Site]:
        found, heads = places(spec, method, "all"), {*spec.task_head, *spec.lm_head}
        matrices = [matrix for place in found for matrix in place.matrices]
        modules = [module for module in base_modules(spec.model.base_model) if module not in heads]
        if method.is_limited:
            modules = matrices + [place.at(place.sublayer.norm) for place in found if place.sublayer.norm]
        sizes = {m: len(bias) for m in modules if isinstance(bias := getattr(m, "bias", None), nn.Parameter)}
        for module, size in (sizes or {matrix: shape_of(matrix)[0] for matrix in matrices}).items():
            yield Site(module, "bitfit", partial(BiasChange, size))

    def patch(self, spec: ModelSpec) -> None:
        for host in hosts(spec, "bitfit"):
            linear.adapt_layer(host)
