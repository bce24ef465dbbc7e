"""A trained folder, opened to answer examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from peft_kernels import api
from peft_kernels.checkpoint import files
from peft_kernels.training.codecs import CODECS, Answer, generation_config
from peft_kernels.training.examples import Example
from peft_kernels.training.spec import Spec, default_dtype, load_base, load_tokenizer

HELD = 32  # batches that are in memory at once, and sorted by length


def task_named(spec: Spec, name: str | None) -> int:
    names = [task.name for task in spec.tasks]
    if name not in names and (name is not None or len(names) > 1):
        raise ValueError(
            f"--task-name is {name or 'missing'}; the tasks are {', '.join(filter(None, names)) or 'one, unnamed'}"
        )
    return 0 if name is None else names.index(name)


class Predictor:
    def __init__(
        self, folder: Path, spec: Spec, *, model: str | None = None, dtype: str | None = None, batch_size: int = 32,
        **generation: Any,
    ) -> None:  # fmt: skip
        """`generation` is for a `GenerationConfig`."""
        tokenizer, dtype = load_tokenizer(str(folder)), dtype or default_dtype()
        if not files.holds_whole_model(folder):
            if model is None and Path(spec.model).is_absolute() and not Path(spec.model).is_dir():
                raise ValueError(f"the base is no longer at {spec.model}; say where it is with --model")
            loaded = api.load(load_base(spec, model or spec.model, tokenizer, dtype), folder)
        elif model is None:  # an adapter's head is in float32, and a regression's needs that
            loaded = api.fuse(
                load_base(spec, str(folder), tokenizer, "float32" if spec.kind == "regression" else dtype)
            )
        else:
            raise ValueError(f"model is given, but {folder} holds a whole model, and needs no base")
        self.model = loaded.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self.codecs = [CODECS[spec.kind](spec, task, tokenizer) for task in range(len(spec.tasks))]
        self.spec, self.batch_size = spec, batch_size
        if spec.writes:
            self.model.generation_config = self.generation_config(**generation)

    def generation_config(self, **options: Any) -> Any:
        return generation_config(self.codecs[0], self.model, **options)

    @torch.no_grad()
    def __call__(self, task: int, examples: Sequence[Example]) -> list[Answer]:
        size, codec = HELD * self.batch_size, self.codecs[task]
        chunks = (examples[start : start + size] for start in range(0, len(examples), size))
        return [answer for chunk in chunks for answer in codec.answer(self.model, chunk, self.batch_size)]
