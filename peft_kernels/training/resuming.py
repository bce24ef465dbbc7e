"""Whether a run is the one that its folder holds. Anything else would go on from other values than were saved."""

from typing import Any

from peft_kernels.training.folder import Folder

_ENDING = "a run resumes only as it began; pass --overwrite to start again"
# The tasks are not free, but the data has its digest.
_FREE = ("tasks", "save_steps", "fsdp", "accumulate", "gradient_checkpointing", "report_to", "ignore_divergence")
_PATHS = ("model", "vocab", "from_adapter")  # which have digests too, but for format 1
_DERIVED = ("steps",)  # from the settings, by a rule that a release may change
_DIGESTS = {
    "data": "the training data is",
    "validation": "the rows that choose the best step are",
    "base": "the base model's weights, or the files of --vocab or --from-adapter, are",
    "tokens_digest": "the tokenizer, or its chat template, is",
}


def check(earlier: dict[str, Any], run: dict[str, Any], folder: Folder) -> None:
    """Compares what both records have so far."""
    for name, value in run["settings"].items():
        was = earlier["settings"].get(name)
        moved = name in _PATHS and earlier["format"] > 1 and "tensors" in earlier and type(was) is type(value) is str
        if name not in _FREE and not moved and was != value:
            raise ValueError(f"{name} is {value!r}, and in {folder.path} it was {was!r}: {_ENDING}")
    for name, words in _DIGESTS.items():
        if name in run and earlier.get(name, run[name]) != run[name]:
            raise ValueError(f"{words} not what the run in {folder.path} had: {_ENDING}")
    now, then = (
        {name: own[name] for name in _DERIVED if name in own} | own.get("config", {}) for own in (run, earlier)
    )
    for name, value in now.items():
        if (was := then.get(name, value)) != value:
            raise ValueError(f"{name} is {value!r}, and in {folder.path} it was {was!r}: {_ENDING}")
