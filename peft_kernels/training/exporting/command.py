"""Which formats hold a run, and the steps of one export."""

import gc
import importlib.util
import os
from pathlib import Path
from typing import Any, NamedTuple

from peft_kernels.ops.arguments import check_choice
from peft_kernels.training.exporting import checking, companions, destination, to_merged, to_onnx, to_peft
from peft_kernels.training.exporting.run import Run
from peft_kernels.training.spec import MODELS

FORMATS: dict[str, Any] = {"merged": to_merged, "peft": to_peft, "onnx": to_onnx}


class Exported(NamedTuple):
    tool: str  # that opened it
    batches: int
    difference: float  # the largest, of a logit from the run's


def _formats(run: Run) -> list[str]:
    return [name for name, own in FORMATS.items() if own.refusal(run) is None]


def formats(folder: Path) -> list[str]:
    """Those that the run in `folder` can be exported to. No weight is read."""
    return _formats(Run(folder))


def _instead(run: Run, to: str) -> str:
    others = " or ".join(f"--to {name}" for name in _formats(run) if name != to)
    return f"use {others}" if others else "no other format holds it, so use peft-kernels predict or pk.from_pretrained"


def _checked(run: Run, own: Any, folder: Path, wanted: list[Any]) -> float:
    try:
        return checking.compare(own.opened(run, MODELS[run.spec.kind], folder), wanted)
    except checking.CheckError:
        raise
    except Exception as error:  # onnxruntime's have no narrower class
        raise checking.CheckError(f"{own.TOOL} cannot run it: {' '.join(str(error).split())[:300]}") from error


def export(
    adapter: str | os.PathLike[str], to: str, out: str | os.PathLike[str], *, model: str | None = None,
    overwrite: bool = False,
) -> Exported:  # fmt: skip
    """What `peft-kernels export` does. `model` names the base where it has moved."""
    check_choice("to", to, tuple(FORMATS))
    run, own, out = Run(Path(adapter), model), FORMATS[to], Path(out)
    if not run.is_whole and run.is_local and not os.path.isdir(run.base):
        raise FileNotFoundError(f"the base {run.base} is not there; say where it is with --model")
    if (reason := own.refusal(run)) is not None:
        raise ValueError(f"{adapter} cannot be exported as {to}: {reason}; {_instead(run, to)}")
    for name in (name for name in own.NEEDS if importlib.util.find_spec(name) is None):
        raise ImportError(f"--to {to} needs {name}, which is missing: pip install 'peft-kernels[{to}]'")
    destination.check_free(out, run, overwrite)

    predictor = run.load()
    tokenizer, described = predictor.codecs[0].tokenizer, companions.described(predictor)
    wanted = checking.expected(predictor.model, run.spec, tokenizer)
    try:
        with destination.writing(out, to) as folder:
            described.save_pretrained(folder)
            if run.spec.writes:
                predictor.model.generation_config = described
            own.write(run, predictor.model, tokenizer, folder)
            del predictor  # so that one model is in memory at a time
            gc.collect()
            companions.write_tokenizer(run, folder)
            companions.write_card(run, folder, to, own.TOOL, own.opening(run, MODELS[run.spec.kind]))
            companions.remove_paths(folder)
            checking.compare_files(folder, run.spec, tokenizer, described)
            difference = _checked(run, own, folder, wanted)
            destination.check_free(out, run, overwrite)  # minutes may have passed
    except checking.CheckError as error:
        raise checking.CheckError(
            f"the {to} export failed, and nothing was written: {error}; {_instead(run, to)}"
        ) from error
    return Exported(own.TOOL, len(wanted), difference)
