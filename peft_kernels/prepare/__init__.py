"""What changes a base model before tuning: NoisyTune and vocabulary expansion."""

from peft_kernels.prepare.alignment import Alignment, align
from peft_kernels.prepare.corpus import train_vectors
from peft_kernels.prepare.lexicon import Lexicon
from peft_kernels.prepare.mixed import MixedTokenizer
from peft_kernels.prepare.rows import expand_table
from peft_kernels.prepare.selection import VocabularyReport
from peft_kernels.prepare.vectors import VectorsError, WordVectors, read_vectors

__all__ = [
    "Alignment",
    "Lexicon",
    "MixedTokenizer",
    "VectorsError",
    "VocabularyReport",
    "WordVectors",
    "align",
    "expand_table",
    "read_vectors",
    "train_vectors",
]
