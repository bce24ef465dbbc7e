"""BitFit: a change to each bias. `layers/linear.py` runs it."""

from collections.abc import Iterator
from functools import partial

from torch import nn

from peft_kernels.methods import BitFit
from peft_kernels.models.adapters.registry import base_modules
from peft_kernels.models.layers import linear
from peft_kernels.models.patch.patch_set import original_class
from peft_kernels.models.spec.model_spec import ModelSpec
from peft_kernels.models.spec.probe import shape_of
from peft_kernels.models.tuners.base import Site, Tuner, all_matrices, hosts, places
from peft_kernels.nn.vectors import BiasChange


class BitFitTuner(Tuner[BitFit]):
    method = BitFit

    def sites(self, spec: ModelSpec, method: BitFit) -> Iterator[Site]:
        found, heads = places(spec, method, "all"), {*spec.task_head, *spec.lm_head}
        matrices = all_matrices(spec, method)
        modules = [module for module in base_modules(spec.model.base_model) if module not in heads]
        if spec.is_discovered:  # any other module's bias may be read without a call, or go elsewhere than its result
            norms = (m for m in base_modules(spec.embedder or spec.model.base_model) if isinstance(m, nn.LayerNorm))
            modules = matrices + [norm for norm in norms if original_class(norm) is nn.LayerNorm]
        if method.is_limited:
            modules = matrices + [place.at(place.sublayer.norm) for place in found if place.sublayer.norm]
        sizes = {m: len(bias) for m in modules if isinstance(bias := getattr(m, "bias", None), nn.Parameter)}
        for module, size in (sizes or {matrix: shape_of(matrix)[0] for matrix in matrices}).items():
            yield Site(module, "bitfit", partial(BiasChange, size))

    def patch(self, spec: ModelSpec) -> None:
        for host in hosts(spec, "bitfit"):
            linear.adapt_layer(host)
