"""Where each method's modules go. They are only made here; the model is not touched."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from peft_kernels.methods import BitFit, Delta, HyperGrid, Primitive, Prompt
from peft_kernels.methods.scope import Scope
from peft_kernels.models import linears
from peft_kernels.models.anatomy import Anatomy, FoundStack, find_module
from peft_kernels.models.dispatching import execution_device
from peft_kernels.models.families import SubLayer
from peft_kernels.models.record import Named
from peft_kernels.nn import Adapter, HeadAdapter, HyperGate, LoRAUpdate, PrefixNetwork
from peft_kernels.nn.vectors import BiasChange, PromptVectors


class Place(NamedTuple):
    stack: FoundStack
    position: int  # of the layer
    layer: nn.Module
    sublayer: SubLayer

    def at(self, path: str | None) -> Any:
        return self.layer.get_submodule(str(path))

    @property
    def inputs(self) -> list[str]:
        return [path for path in self.sublayer.inputs if find_module(self.layer, path) is not None]

    @property
    def matrices(self) -> list[nn.Module]:
        return [self.at(path) for path in (*self.inputs, self.sublayer.output)]


class Addition(NamedTuple):
    """`module` is to become `host.attribute[name]`."""

    host: nn.Module
    attribute: str
    module: Any
    method: Primitive
    places: tuple[Place, ...] = ()  # those that it serves


def placement(near: nn.Module) -> dict[str, Any]:
    """New parameters go where the layer's are, in float32 at least, since half precision loses small updates."""
    weight = next(near.parameters())
    device = execution_device(near) or weight.device if weight.is_meta else weight.device  # it may be offloaded
    return {"device": device, "dtype": torch.float64 if weight.dtype == torch.float64 else torch.float32}


def _places(anatomy: Anatomy, method: Scope, site: str) -> list[Place]:
    """Those of a site, or of "all", within the method's scope. What it names and the model lacks is an error."""
    model, wanted = type(anatomy.model).__name__, method.scope
    stacks = [stack for stack in anatomy.stacks if stack.role in (wanted["stacks"] or [stack.role])]
    for role in set(wanted["stacks"] or ()) - {stack.role for stack in stacks}:
        raise ValueError(f"{method} is limited to the {role}, but {model} has none")
    deepest = max(len(stack.layers) for stack in stacks)
    for index in wanted["layers"] or ():
        if not -deepest <= index < deepest:
            raise ValueError(f"{method} is limited to layer {index}, but {model} has {deepest} layers there")
    places = [
        Place(stack, index, layer, sublayer)
        for stack in stacks
        for index, (layer, sublayers) in enumerate(stack.layers.items())
        if wanted["layers"] is None or index in wanted["layers"] or index - len(stack.layers) in wanted["layers"]
        for sublayer in sublayers
        if site in (sublayer.site, "all") and sublayer.kind in anatomy.kinds
        if sublayer.kind in ("ffn", *(wanted["attentions"] or ("self", "cross")))
    ]
    for kind in set(wanted["attentions"] or ()) - {place.sublayer.kind for place in places}:
        raise ValueError(f"{method} is limited to {kind}-attention, but {model} has none there")
    return places


class Placer:
    """With `blank`, modules are made on the meta device, to be filled from a checkpoint."""

    def __init__(self, anatomy: Anatomy, blank: bool) -> None:
        self.anatomy, self.blank, self.width = anatomy, blank, anatomy.model.config.hidden_size
        added = {inner for named in anatomy.model.modules() if isinstance(named, Named) for inner in named.modules()}
        self.paths = {module: path for path, module in anatomy.model.named_modules() if module not in added}

    def _near(self, module: nn.Module) -> dict[str, Any]:
        return placement(module) | ({"device": "meta"} if self.blank else {})

    def additions(self, method: Primitive) -> Iterator[Addition]:
        if isinstance(method, Delta):
            return {"prefix": self._prefixes, "adapter": self._adapters, "lora": self._loras}[method.form](method)
        if isinstance(method, HyperGrid):
            return self._gates(method)
        return self._prompt(method) if isinstance(method, Prompt) else self._biases(method)

    def _prefixes(self, delta: Delta) -> Iterator[Addition]:
        groups: dict[tuple[nn.Module, str], list[Place]] = {}
        for place in _places(self.anatomy, delta, "attention"):
            groups.setdefault((place.stack.module, place.sublayer.kind), []).append(place)
        for (stack, kind), places in groups.items():
            shapes = [self.anatomy.kv_shape(place.at(place.sublayer.path)) for place in places]
            network = PrefixNetwork(shapes, delta.rank, self.width, delta.hidden, **self._near(places[0].layer))
            if delta.tokens is not None and delta.hidden is not None:
                network.start = network.embedding.new_zeros(delta.rank, network.features)
            first = places[0].position  # several prefixes may share out a stack's layers
            yield Addition(stack, f"{kind}_prefix" + (f"_{first}" if first else ""), network, delta, tuple(places))

    def _adapters(self, delta: Delta) -> Iterator[Addition]:
        options = {name: getattr(delta, name) for name in ("rank", "scale", "activation", "dropout", "init")}
        for place in _places(self.anatomy, delta, "attention" if delta.site == "head" else delta.site):
            own = options | self._near(place.layer)
            if delta.site == "head":
                host = place.at(place.sublayer.path)
                yield Addition(host, "head_adapter", HeadAdapter(*self.anatomy.kv_shape(host), **own), delta, (place,))
                continue
            if delta.after_norm and place.sublayer.norm is None:
                raise ValueError(f"{delta} needs the sub-layer's norm, which this family's description does not name")
            host = place.at(place.sublayer.host_path(delta.insertion))
            yield Addition(host, delta.insertion, Adapter(self.width, **own), delta, (place,))

    def _targeted(self, delta: Delta, in_scope: list[nn.Module]) -> Iterator[nn.Module]:
        """A name is looked for among the layers' matrices, and failing that in the rest of the model."""
        in_layers = {matrix for place in _places(self.anatomy, Scope(), "all") for matrix in place.matrices}
        rest = [m for m in self.paths if isinstance(m, linears.LINEARS) and m not in in_layers and not delta.is_limited]
        for target in delta.targets or ():
            found = [[m for m in some if f".{self.paths[m]}".endswith(f".{target}")] for some in (in_scope, rest)]
            if not any(found):
                names = ", ".join(dict.fromkeys(self.paths[matrix].rpartition(".")[2] for matrix in in_scope))
                raise ValueError(f"the target {target!r} matches no linear layer; the layers' matrices are {names}")
            yield from found[0] or found[1]

    def _loras(self, delta: Delta) -> Iterator[Addition]:
        places = _places(self.anatomy, delta, delta.site)
        matrices = [matrix for place in places for matrix in place.matrices]
        if delta.site == "attention":  # q and v, or the matrix that holds them
            matrices = [place.at(path) for place in places for path in (*place.inputs[:1], *place.inputs[-1:])]
        elif delta.targets is not None:
            matrices = list(self._targeted(delta, matrices))
        if not matrices:
            raise ValueError(f"{delta} needs an attention's projections, which this family's description does not name")
        for matrix in dict.fromkeys(matrices):
            if not isinstance(matrix, linears.LINEARS):
                raise ValueError(f"{delta} needs a linear layer, but {self.paths[matrix]} is a {type(matrix)}")
            (out, width), options = linears.shape_of(matrix), self._near(matrix)
            update = LoRAUpdate(
                width, out, delta.rank, scale=delta.scale, dropout=delta.dropout, init=delta.init, **options
            )
            yield Addition(matrix, "lora", update, delta)

    def _gates(self, grid: HyperGrid) -> Iterator[Addition]:
        if getattr(self.anatomy.model.config, "chunk_size_feed_forward", 0):
            raise ValueError("chunk_size_feed_forward is set, and a chunk does not hold its first token; set it to 0")
        if grid.tasks is None and self.anatomy.stacks[0].is_causal:
            raise ValueError(
                "the first position of a decoder-only model sees one token, often the same for every task; "
                "use HyperGrid(tasks=N), and pass task_ids to forward and generate"
            )
        for place in _places(self.anatomy, grid, "ffn"):
            if not linears.is_plain(matrix := place.at(place.sublayer.output)):
                raise ValueError(f"{grid} needs a plain linear layer, but {self.paths[matrix]} is a {type(matrix)}")
            network = HyperGate(
                *linears.shape_of(matrix), grid.variant, grid.rows, grid.cols, tasks=grid.tasks, literal=grid.literal,
                **self._near(place.layer),
            )  # fmt: skip
            yield Addition(matrix, "hypergrid", network, grid, (place,))

    def _prompt(self, prompt: Prompt) -> Iterator[Addition]:
        stack = self.anatomy.stacks[0]
        host: Any = self.anatomy.embedder(stack)
        if host is None and vars(stack.module).get("layerdrop"):
            raise ValueError(f"{prompt} joins at the first layer, which layerdrop may skip; set that to 0")
        vectors = PromptVectors(prompt.length, self.width, **self._near(stack.module))
        if host is not None and not vectors.embedding.is_meta:  # the embeddings of random tokens, as in the paper
            table = host.get_input_embeddings()
            with torch.no_grad():
                ids = torch.randint(table.num_embeddings, (prompt.length,), device=placement(table)["device"])
                vectors.embedding.copy_(table(ids))
        yield Addition(next(iter(stack.layers)) if host is None else host, "prompt", vectors, prompt)

    def _biases(self, method: BitFit) -> Iterator[Addition]:
        places = _places(self.anatomy, method, "all")
        matrices = [matrix for place in places for matrix in place.matrices]
        if method.is_limited:
            modules = matrices + [place.at(place.sublayer.norm) for place in places if place.sublayer.norm]
        else:
            outside = {*self.anatomy.task_head(), *self.anatomy.lm_head()}
            modules = [
                module
                for module in self.anatomy.model.base_model.modules()
                if module in self.paths and module not in outside
            ]
        sizes = {m: len(bias) for m in modules if isinstance(bias := getattr(m, "bias", None), nn.Parameter)}
        for module, size in (sizes or {matrix: linears.shape_of(matrix)[0] for matrix in matrices}).items():
            yield Addition(module, "bitfit", BiasChange(size, **self._near(module)), method)
