"""The public names that need transformers. The package imports this on their first use."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from torch import Tensor, nn

from peft_kernels import checkpoint, models
from peft_kernels.checkpoint import CheckpointError, from_pretrained, lora_config, saving, to_peft
from peft_kernels.methods import Method
from peft_kernels.models import (
    Family,
    Stack,
    SubLayer,
    explain,
    for_budget,
    prefix_gates,
    register_family,
    runtime,
)
from peft_kernels.models.adapters import lifecycle
from peft_kernels.models.adapters.disabling import disable_adapter
from peft_kernels.models.adapters.registry import adapted_models
from peft_kernels.models.domain.expand_vocab import expand
from peft_kernels.models.domain.noisytune import noisytune
from peft_kernels.models.patch.state import locked, records
from peft_kernels.models.peft_compat import check_module
from peft_kernels.plots import tables
from peft_kernels.prepare.selection import VocabularyReport
from peft_kernels.sentence.entry_points import adds_adapter, changes, load, save

if TYPE_CHECKING:
    from peft import LoraConfig

__all__ = [
    "CheckpointError",
    "Family",
    "Stack",
    "SubLayer",
    "adapt",
    "disable_adapter",
    "expand_vocab",
    "explain",
    "for_budget",
    "from_pretrained",
    "fuse",
    "list_adapters",
    "load",
    "merge",
    "noisytune",
    "plot_prefix_gates",
    "prefix_gates",
    "register_family",
    "remove_adapter",
    "save",
    "set_adapter",
    "to_peft",
    "unfuse",
]

Model = TypeVar("Model", bound=nn.Module)

fuse, unfuse, merge = changes(models.fuse, lambda model: model), changes(models.unfuse), changes(checkpoint.merge)


@adds_adapter
def adapt(
    model: Model,
    *methods: "Method | LoraConfig",
    name: str = "default",
    unpad: bool | Literal["always"] | None = None,
    fused_loss: bool | None = None,
    label_smoothing: float | None = None,
    share_prompts: bool | None = None,
) -> Model:
    """Add methods to a transformers model, in place and already fused, and return it.

    The base model and an LM head are frozen, unless HyperGrid trains them. The methods and a task head train.
    Whatever trains is in float32, even on a half-precision base. The model keeps its class and its `forward`, and its
    `save_pretrained` writes the adapter alone. A call that fails changes nothing.

    Args:
        model: with any head or none; or a `SentenceTransformer` or a `CrossEncoder`.
        methods: `Delta` values, presets such as `MAM()`, `Prompt`, `BitFit`, at most one `HyperGrid`, and at most
            one of peft's `LoraConfig`.
        name: appears in the new parameters' names. It joins the model's other adapters as the active one.
        unpad, fused_loss, label_smoothing, share_prompts: as for `fuse`.
    """
    with locked(model):
        options = runtime.options_for(
            model, unpad=unpad, fused_loss=fused_loss, label_smoothing=label_smoothing, share_prompts=share_prompts
        )
        lora_config.plan_for(model, methods, name).carry_out(options)
        saving.attach(model)
        runtime.warn_of_idle_options(model, options, share_prompts)
    return model


def expand_vocab(
    model: nn.Module,
    tokenizer: Any,
    vectors: Any = None,
    max_new: int | None = None,
    *,
    corpus: Any = None,
    min_count: int | None = None,
    init: str = "aligned",
    blend: bool = False,
    seed: int = 0,
    distill: bool | int = False,
) -> VocabularyReport:
    """Give a domain's words a token each, and the model a row for each, in place. The report has the new tokenizer.

    Under `adapt`, before or after, the new rows train and the old ones do not. A call that fails changes nothing.

    Args:
        vectors: from `read_vectors`, a file's path, gensim's, or a mapping from words.
        max_new: the most words to add, of those that save the most tokens.
        corpus: texts, or a file with one on each line. It gives the counts, and without `vectors` trains word2vec.
        min_count: the fewest times that a new word is seen, where there are counts; by default 5.
        init: "aligned" maps the vectors into the table, and "pieces" is the mean of a word's old rows. "random" and
            "unaligned" are baselines.
        blend: also move each shared word's row halfway to its mapped vector.
        distill: then train the new rows on the corpus, until the model's hidden states are near those for the old
            pieces. A number is how many passages to take for each word; True takes 10.
    """
    report = expand(model, tokenizer, vectors, max_new, corpus, min_count, init, blend, seed, distill)
    if records(model):
        saving.attach(model)
    return report


def list_adapters(model: nn.Module) -> list[str]:
    """The names of the adapters that `adapt` and `load` have put on the model, in that order."""
    check_module(model)
    return [name for adapted in adapted_models(model) for name in records(adapted)]


def set_adapter(model: Model, name: str) -> Model:
    """Make an adapter the active one, with its task head and its labels, and return the model."""
    adapted = saving.the_adapted(model, "switch", "set_adapter")
    with locked(adapted):
        lifecycle.switch(adapted, name)
        saving.attach(adapted)
    return model


@changes
def remove_adapter(model: Model, name: str) -> Model:
    """Take an adapter off the model, and return the model. Without any, it is the base model again."""
    adapted = saving.the_adapted(model, "remove", "delete_adapter")
    with locked(adapted):
        lifecycle.remove(adapted, name)
        if records(adapted):
            saving.attach(adapted)
    return model


def plot_prefix_gates(gates: Mapping[str, Tensor], file: str | os.PathLike[str] | None = None) -> Any:
    """A heat map of layers by heads for each entry of `prefix_gates`. Returns the matplotlib figure."""
    return tables(gates, "λ", ("layer", "head"), file)
