"""Uploading a saved adapter, for `save_pretrained(push_to_hub=True)`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi

from peft_kernels.checkpoint import files

OPTIONS = ("repo_id", "private", "commit_message", "commit_description", "create_pr", "revision")


def push(
    folder: Path, adapters: Iterable[str], token: str | bool | None, repo_id: str | None = None,
    private: bool | None = None, commit_message: str | None = None, **commit: Any,
) -> None:  # fmt: skip
    """The files of the adapters in these subfolders, in one commit. Nothing else in the folder is uploaded."""
    paths = [Path(adapter, name) for adapter in adapters for name in files.names_in(folder / adapter)]
    api, message = HfApi(), commit_message or "Upload adapter"
    repo_id = api.create_repo(repo_id or folder.resolve().name, private=private, token=token, exist_ok=True).repo_id
    operations = [CommitOperationAdd(path.as_posix(), str(folder / path)) for path in paths]
    api.create_commit(repo_id=repo_id, operations=operations, commit_message=message, token=token, **commit)
