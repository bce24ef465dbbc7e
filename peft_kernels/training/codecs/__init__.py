"""Each kind of task's way from examples to a model's inputs, and from its outputs to answers."""

from peft_kernels.training.codecs.base import Answer, Codec
from peft_kernels.training.codecs.chats import Chats
from peft_kernels.training.codecs.heads import Classes, LabelSets, Numbers, Tags
from peft_kernels.training.codecs.texts import Continuations, Texts, generation_config, room_to_write

CODECS: dict[str, type[Codec]] = {
    "classification": Classes,
    "multilabel": LabelSets,
    "regression": Numbers,
    "tagging": Tags,
    "seq2seq": Texts,
    "causal": Continuations,
    "chat": Chats,
}

__all__ = ["CODECS", "Answer", "Codec", "generation_config", "room_to_write"]
