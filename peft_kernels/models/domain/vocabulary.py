"""A model's tensors with a row for each token: growing them, and training their new rows alone.

In an adapted model those rows are parameters of their own, which hooks put in the place of the tables' rows. An
optimiser then never sees the old ones.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from peft_kernels.models.adapters.registry import base_modules, base_parameters
from peft_kernels.models.patch import patch_set, torch_compat
from peft_kernels.models.patch.configs import own_configs

_TRAINED = {"input": "new_rows", "output": "new_rows", "bias": "new_bias"}  # the parameters' names, by role
PEFT_WRAPS = ("base_layer", "original_module", "token_adapter")  # where peft keeps the module that it wraps


@dataclass(frozen=True)
class Vocabulary:
    """A model whose vocabulary was expanded holds this as `vocabulary`."""

    base_rows: int  # that its tables had
    first: int  # the first new id
    words: tuple[str, ...] = field(repr=False)
    blended: tuple[int, ...] = field(repr=False)  # old ids whose rows changed
    tokenizer: Any = field(repr=False, compare=False)  # the report's, or after loading its files by name

    @property
    def rows(self) -> int:
        return max(self.base_rows, self.ids.stop)

    @property
    def ids(self) -> slice:
        return slice(self.first, self.first + len(self.words))


def of(model: nn.Module) -> Vocabulary | None:
    return vars(model).get("vocabulary")


def trained_rows(model: nn.Module) -> dict[str, nn.Parameter]:
    return {key: p for key, p in base_parameters(model).items() if key.rpartition(".")[2] in _TRAINED.values()}


def _under_peft(module: nn.Module) -> Any:
    inner = (torch_compat.children(module).get(name) for name in PEFT_WRAPS)
    return next((_under_peft(found) for found in inner if found is not None), module)


class Tables:
    """`parameters` holds, by role, the "input" table, an "output" one that is not tied to it, and an output "bias"."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, embedding = model, _under_peft(model.get_input_embeddings())
        self.head = (head := model.get_output_embeddings()) and _under_peft(head)
        if not isinstance(embedding, nn.Embedding) or model.main_input_name != "input_ids":
            raise ValueError(f"{type(model).__name__} reads no tokens, so it has no vocabulary to expand")
        if self.head is not None and not issubclass(patch_set.original_class(self.head), nn.Linear):
            raise ValueError(f"the LM head is a {type(self.head).__name__}; expand the vocabulary before replacing it")
        self.rows = len(embedding.weight)
        parts = (part.get_input_embeddings() for part in base_modules(model) if isinstance(part, PreTrainedModel))
        self.embeddings: list[Any] = list(dict.fromkeys(map(_under_peft, parts)))
        if any(getattr(other, "weight", None) is not embedding.weight for other in self.embeddings):
            raise ValueError(f"{type(model).__name__} has several input tables that are not tied; one can be expanded")
        self.parameters: dict[str, Any] = {"input": embedding.weight}
        if self.head is not None and self.head.weight is not embedding.weight:
            self.parameters["output"] = self.head.weight
        if self.head is not None and self.head.bias is not None:
            self.parameters["bias"] = self.head.bias

    def check_whole(self) -> None:
        if self.head is not None and any(self.head.children()):
            raise ValueError("the LM head has an adapter, which cannot grow; expand the vocabulary before adapting")
        for role, tensor in self.parameters.items():
            if type(tensor) is not nn.Parameter or tensor.is_meta or tensor.itemsize < 2 or len(tensor) != self.rows:
                raise ValueError(
                    f"the {role} table is sharded, quantised, offloaded or of another length; "
                    "expand the vocabulary while it is a plain tensor"
                )

    def others(self) -> list[Tensor]:
        """Biases that no layer trains: BART's buffer, and an untied twin that BERT keeps beside its LM head."""
        parents = (module for module in self.model.modules() if self.head in module.children())
        found = (*(getattr(parent, "bias", None) for parent in parents), getattr(self.model, "final_logits_bias", None))
        return [t for t in found if t is not None and t is not self.parameters.get("bias") and t.shape[-1] == self.rows]

    def hosts(self, role: str) -> list[Any]:
        tied = [self.head] if self.head is not None and "output" not in self.parameters else []
        return [*self.embeddings, *tied] if role == "input" else [self.head]

    def keys(self) -> dict[str, str]:
        """By role, the key that its new rows have when they train."""
        keys = {parameter: key for key, parameter in self.model.named_parameters()}
        paths = {module: path for path, module in self.model.named_modules()}
        hosts = {role: min(self.hosts(role), key=list(paths).index) for role, p in self.parameters.items() if p in keys}
        return {role: f"{paths[host]}.{_TRAINED[role]}" for role, host in hosts.items()}

    def _set_length(self, rows: int) -> None:
        own_configs(self.model)
        for module in self.model.modules():
            for holder in (module, vars(module).get("config")):
                if getattr(holder, "vocab_size", None) == self.rows:
                    holder.vocab_size = rows
        for embedding in self.embeddings:
            embedding.num_embeddings = rows
        if self.head is not None:
            self.head.out_features = rows
        self.rows = rows

    @contextlib.contextmanager
    def grown(self, ids: slice) -> Iterator[None]:
        """With rows for these ids, unless the block raises. The parameters stay the same objects, and so stay tied.

        An output row starts as the mean of the old ones and a bias as the least, which makes a new token unlikely.
        """
        old, rows = {tensor: tensor.data for tensor in (*self.parameters.values(), *self.others())}, self.rows
        matrices, length = [p for role, p in self.parameters.items() if role != "bias"], max(rows, ids.stop)
        try:
            for tensor, data in old.items():
                is_matrix = any(tensor is matrix for matrix in matrices)
                data = data if is_matrix else data.reshape(-1)
                longer = torch.cat([data, data.new_empty(length - rows, *data.shape[1:])])
                longer[ids] = data[: ids.start].mean(0, dtype=torch.float32) if is_matrix else data[: ids.start].min()
                tensor.grad, tensor.data = None, longer if is_matrix else longer.view(*tensor.shape[:-1], -1)
            self._set_length(length)
            yield
        except BaseException:
            for tensor, data in old.items():
                tensor.data = data
            self._set_length(rows)
            raise


def scaled(embedding: nn.Module, rows: Tensor) -> Tensor:
    """As the embedding gives its own."""
    if (scale := getattr(embedding, "embed_scale", None)) is None:
        return rows
    return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)


def _embed(first: int, embedding: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
    [ids], rows = (*args, *kwargs.values()), embedding.new_rows
    own = ids - first
    found = scaled(embedding, F.embedding(own.clamp(0, len(rows) - 1), rows).to(output.dtype))
    return torch.where(((own >= 0) & (own < len(rows)))[..., None], found, output)


def _predict(first: int, head: Any, args: tuple[Tensor], logits: Tensor) -> Tensor:
    bias = head.new_bias.to(logits.dtype) if hasattr(head, "new_bias") else None
    found = F.linear(args[0].to(logits.dtype), head.new_rows.to(logits.dtype), bias)
    return logits.slice_scatter(found, -1, first, first + len(head.new_rows))


def train_rows(model: nn.Module) -> None:
    """For a frozen model."""
    if (grown := of(model)) is None:
        return
    tables = Tables(model)
    for role, table in tables.parameters.items():
        rows = nn.Parameter(table.detach()[grown.ids].to(torch.promote_types(table.dtype, torch.float32), copy=True))
        for host in tables.hosts(role):
            patch_set.set_lasting(host, **{_TRAINED[role]: rows})


def patch(model: nn.Module) -> None:
    if (grown := of(model)) is not None and trained_rows(model):
        for embedding in (tables := Tables(model)).embeddings:
            patch_set.post_hook(embedding, partial(_embed, grown.first), with_kwargs=True, prepend=True)
        if tables.head is not None:
            patch_set.post_hook(tables.head, partial(_predict, grown.first), prepend=True)


@torch.no_grad()
def fold_rows(model: nn.Module) -> None:
    """Put what has trained into the tables, and take out the parameters."""
    if (grown := of(model)) is not None and trained_rows(model):
        for role, table in (tables := Tables(model)).parameters.items():
            table[grown.ids] = getattr(tables.hosts(role)[0], _TRAINED[role])
            for host in tables.hosts(role):
                patch_set.drop_attribute(host, _TRAINED[role])
