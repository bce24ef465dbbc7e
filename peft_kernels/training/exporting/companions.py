"""What lies beside the weights in every export: the tokenizer, the labels or the generation config, and the card."""

import copy
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from peft_kernels.checkpoint import files, pretrained
from peft_kernels.training import card
from peft_kernels.training.exporting.run import Run
from peft_kernels.training.folder import CARD, Folder
from peft_kernels.training.predictor import Predictor


def described(predictor: Predictor) -> Any:
    """The generation config of a model that writes text, and of any other the config, which has its labels."""
    if predictor.spec.writes:
        return predictor.generation_config()
    config = copy.deepcopy(predictor.model.config)
    config.architectures = [type(predictor.model).__name__]
    vars(config).pop("quantization_config", None)  # it would say that the base's files are quantised
    return config


def write_tokenizer(run: Run, folder: Path) -> None:
    """Set so that a plain call pads and cuts as `predict` does."""
    options: dict[str, Any] = {"padding_side": "left" if run.spec.writes and run.spec.kind != "seq2seq" else "right"}
    if not run.spec.writes:
        options |= {"model_max_length": run.spec.max_length, "split_special_tokens": True}
    pretrained.load_tokenizer(str(run.folder), **options).save_pretrained(folder)


def _without_paths(content: dict[str, Any]) -> dict[str, Any]:
    def is_path(key: str, value: Any) -> bool:
        return key.endswith(("name_or_path", "_file", "_dir")) and isinstance(value, str) and os.path.isabs(value)

    return {key: value for key, value in content.items() if not is_path(key, value)}


def remove_paths(folder: Path) -> None:
    """transformers hands on those that it finds in a base's files."""
    for path in filter(Path.exists, (folder / files.MODEL_CONFIG, folder / "tokenizer_config.json")):
        content = json.loads(path.read_bytes(), object_hook=_without_paths)
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _usage(run: Run, to: str) -> str:
    """No export leaves an offset for its user to add."""
    tasks = [dataclasses.replace(task, offset=0.0) for task in run.spec.tasks]
    usage = card.usage(dataclasses.replace(run.spec, tasks=tasks))
    return usage.replace('return_tensors="pt"', 'return_tensors="np"') if to == "onnx" else usage


def write_card(run: Run, folder: Path, to: str, tool: str, opening: str) -> None:
    method = Folder(run.folder).record()["settings"]["method"]
    method = method if isinstance(method, str) else " and ".join(method)
    library = "onnx" if to == "onnx" else tool
    header = ModelCardData(base_model=None if run.is_local else run.base, library_name=library)
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {Path(run.base_name).name if run.is_local else run.base}, tuned for {run.spec.kind}",
        f"Trained with `{method}` by peft_kernels, and exported as `{to}`. It opens in {tool}, without peft_kernels.",
        f'```python\nfolder = "THIS_FOLDER"\n\n{opening}\n```',
        "## The prompt's form",
        _usage(run, to),
    ]
    (folder / CARD).write_text("\n\n".join(part.strip() for part in parts) + "\n", encoding="utf-8")
