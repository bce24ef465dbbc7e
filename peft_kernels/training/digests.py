"""Digests by which a run knows that it resumes from what it saved, on what it began with."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from peft_kernels.checkpoint import files, pretrained
from peft_kernels.training.settings import Settings

_NOT_THE_MODELS = ("_name_or_path", "transformers_version", "quantization_config")  # in its configuration


def of_tensors(tensors: Mapping[str, Tensor]) -> str:
    """A checksum for each, which takes a second for some gigabytes, guards against accidents alone."""
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)} {zlib.crc32(data.data)}\n".encode())
    return digest.hexdigest()


def _of_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def of_start(model: Any, settings: Settings) -> str:
    """The base as it was loaded, without the head that was drawn for it, and the files that are put onto it."""
    parameters = dict(model.named_parameters())
    keys = parameters if model.can_generate() else pretrained.without_head(model, parameters)
    given = [Path(path) for path in (settings.vocab, settings.from_adapter) if isinstance(path, str)]
    paths = [path / name for path in given for name in ("", files.CONFIG, files.ROWS)]
    return of_tensors({key: parameters[key] for key in keys}) + _of_files(paths)


def settings_of(config: Any) -> dict[str, Any]:
    """Of a model. Another version of transformers may add to them, so they are compared name by name."""
    found = json.loads(config.to_json_string(use_diff=False))
    return {name: value for name, value in found.items() if name not in (*_NOT_THE_MODELS, "id2label", "label2id")}


def of_tokens(tokenizer: Any, rows: Iterable[Mapping[str, Any]], is_chat: bool) -> str:
    """A chat template may put today's date into the rows, so it stands in for them."""
    digest = hashlib.sha256(
        json.dumps([sorted(tokenizer.get_vocab().items()), is_chat and tokenizer.chat_template]).encode()
    )
    for row in () if is_chat else rows:
        digest.update(b"".join(value.tobytes() for _, value in sorted(row.items())))
    return digest.hexdigest()
