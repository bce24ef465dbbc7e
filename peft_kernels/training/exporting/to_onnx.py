"""A graph from token ids to logits, for onnxruntime."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from peft_kernels.training.exporting import checking
from peft_kernels.training.exporting.run import Run

TOOL, NEEDS = "onnxruntime", ("onnx", "onnx_ir", "onnxruntime", "onnxscript")
FILE = "model.onnx"
_OPSET = 18
_MOST_INSIDE = 1536 * 2**20  # bytes of weights; protobuf ends at 2 GB, and the graph needs room too


def refusal(run: Run) -> str | None:
    if run.spec.writes:
        return "its model writes text, which takes a decoding loop and a cache, and the graph would have neither"
    return None


class _Logits(nn.Module):
    offsets: Tensor | None

    def __init__(self, model: Any, offsets: Tensor | None) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("offsets", offsets)
        self.options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}

    def forward(self, batch: checking.Batch) -> Tensor:
        logits = self.model(**batch, **self.options).logits
        return logits if self.offsets is None else logits.double() + self.offsets


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own workings at length. Whether its result is right, the check says."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _traced(run: Run, model: Any, example: checking.Batch) -> Any:
    rows, length = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    shapes = {name: dict(enumerate((rows, length)[: tensor.dim()])) for name, tensor in example.items()}
    module = _Logits(model, checking.offsets(run.spec)).eval()
    try:
        with _quietly(), torch.no_grad():
            program = torch.export.export(module, (example,), dynamic_shapes=(shapes,))
            return torch.onnx.export(
                program, input_names=list(example), output_names=["logits"], opset_version=_OPSET, verbose=False
            )
    except Exception as error:  # the tracer and the exporter share no narrower class
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise checking.CheckError(f"PyTorch cannot trace this {type(model).__name__}: {cause}") from error


def write(run: Run, model: Any, tokenizer: Any, folder: Path) -> None:
    import onnx_ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    program = _traced(run, model, checking.example(run.spec, tokenizer))
    graph = program.model.graph
    program.rename_axes(dict(zip(graph.inputs[0].shape, ("batch", "length"), strict=True)))
    ClearMetadataAndDocStringPass()(program.model)  # each node has its stack trace, with full paths
    size = sum(value.const_value.nbytes for value in graph.initializers.values())
    onnx_ir.save(program.model, folder / FILE, external_data=f"{FILE}.data" if size > _MOST_INSIDE else None)


def opened(run: Run, kind: str, folder: Path) -> checking.Logits:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it prints an error and raises it too
    session = onnxruntime.InferenceSession(str(folder / FILE), options, ["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(["logits"], {k: t.numpy() for k, t in batch.items()})[0])


def opening(run: Run, kind: str) -> str:
    task_ids = 'inputs["task_ids"] = [0, 0]  # for each row, the number of its task\n' * run.spec.gated
    return f"""import onnxruntime
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
session = onnxruntime.InferenceSession(f"{{folder}}/{FILE}")
inputs = dict(tokenizer(["A text", "And another text"], padding=True, truncation=True, return_tensors="np"))
{task_ids}[logits] = session.run(["logits"], inputs)"""
