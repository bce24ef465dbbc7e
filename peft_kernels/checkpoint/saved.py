"""What each reader makes of a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

from peft_kernels.checkpoint.files import Tensors
from peft_kernels.methods import Primitive
from peft_kernels.models.domain.vocabulary import Vocabulary
from peft_kernels.prepare.noise import Noise


@dataclass
class Saved:
    methods: tuple[Primitive, ...]
    name: str  # the adapter's, in the keys
    tensors: Tensors  # by their keys in an adapted model's state dict
    frozen: set[str] = field(default_factory=set)  # those of the base model that are not to train
    base: dict[str, Any] = field(default_factory=dict)  # what is known of the model that it was trained on
    labels: dict[str, Any] = field(default_factory=dict)  # for the configuration of a model that takes the head
    is_ours: bool = False
    noises: tuple[Noise, ...] = ()
    vocabulary: Vocabulary | None = None
    rows: Tensors = field(default_factory=dict)  # of its tables, where they are not among the tensors
