"""sentence-transformers' `Transformer`, which opens our adapters. A saved model names this class by its path."""

from pathlib import Path
from typing import Any

import huggingface_hub
from sentence_transformers.base import modules

from peft_kernels import sentence
from peft_kernels.checkpoint import files, loading
from peft_kernels.checkpoint.files import CheckpointError
from peft_kernels.methods import Delta
from peft_kernels.models.fuse import fuse
from peft_kernels.models.patch.state import records

_OF_THE_ADAPTER = ("revision", "subfolder")  # options that find its folder, and not its base
_OF_THE_HUB = ("token", "cache_dir", "revision", "local_files_only")


def _folder(name: str, options: dict[str, Any]) -> Path:
    if not Path(name).is_dir():
        name = huggingface_hub.snapshot_download(name, **{key: options[key] for key in _OF_THE_HUB if key in options})
    return Path(name, options.get("subfolder") or "")


def _of_base(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _OF_THE_ADAPTER}


def _saved(folder: Path) -> dict[str, Any] | None:
    return None if (path := files.own_config(folder)) is None else files.read_json(path)


def _base(folder: Path, saved: dict[str, Any]) -> str:
    if not (name := saved.get("base", {}).get("name")):
        raise CheckpointError(f"{folder} does not name its base model; open that, and call pk.load")
    return name


def _is_plain_lora(model: Any) -> bool:
    """transformers opens the files of a DoRA too, but without its magnitudes."""
    methods = [method for record in records(model).values() for method in record.methods]
    return len(records(model)) == 1 and all(isinstance(m, Delta) and m.form == "lora" and not m.dora for m in methods)


class Transformer(modules.Transformer):
    def _load_config(self, model_name_or_path: str, backend: str, config_kwargs: dict[str, Any]) -> tuple[Any, bool]:
        if (saved := _saved(folder := _folder(model_name_or_path, config_kwargs))) is None:
            return super()._load_config(model_name_or_path, backend, config_kwargs)
        if backend != "torch":
            raise ValueError(f"an adapter needs the torch backend; for {backend!r}, call pk.merge and save that")
        return super()._load_config(_base(folder, saved), backend, _of_base(config_kwargs))

    def _load_model(
        self, model_name_or_path: str, transformer_task: Any, config: Any, backend: str, is_peft_model: bool,
        **options: Any,
    ) -> Any:  # fmt: skip
        if (saved := _saved(folder := _folder(model_name_or_path, options))) is None:
            return super()._load_model(model_name_or_path, transformer_task, config, backend, is_peft_model, **options)
        if labels := saved["labels"].get("id2label"):
            config.num_labels, options = len(labels), options | {"ignore_mismatched_sizes": True}
        model = super()._load_model(_base(folder, saved), transformer_task, config, backend, False, **_of_base(options))
        listed = files.read_json(path, list) if (path := folder / sentence.MODULES).is_file() else [{"type": ""}]
        unpad: Any = "always" if sentence.masks_padding(entry["type"] for entry in listed) else True
        for path in sorted(folder.iterdir()):  # `save_pretrained` puts the adapters that are not active there
            if (other := _saved(path)) and any(f".{other['name']}." in key for key in saved.get("others", ())):
                loading.load(model, path, other["name"])
        return loading.load(model, folder, saved["name"], unpad=unpad)

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().load(*args, **kwargs)
        if records(module.model) and module.query_expansion:
            fuse(module.model, unpad=True)
        sentence.follow(module)
        return module

    def save(self, output_path: str, *args: Any, **kwargs: Any) -> None:
        """The pipeline writes this module's class into its list next."""
        super().save(output_path, *args, **kwargs)
        for_peft = _is_plain_lora(self.model) and Path(output_path, files.PEFT_CONFIG).exists()
        self.__class__ = ForPeft if for_peft or not records(self.model) else Transformer


class ForPeft(Transformer):
    """For a plain LoRA. It goes by their class's name, so that a saved model opens with peft, where we are not.

    Their trainer opens its checkpoints with the classes of the model in memory, and so with this one.
    """

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (), self.__getstate__()


ForPeft.__module__, ForPeft.__name__ = modules.Transformer.__module__, modules.Transformer.__name__


def _blank() -> ForPeft:
    return object.__new__(ForPeft)


def choose_class(module: Any) -> bool:
    """False for a subclass of the user's, which stays."""
    if type(module) not in (modules.Transformer, Transformer, ForPeft):
        return False
    ours = ForPeft if _is_plain_lora(module.model) else Transformer
    module.__class__ = ours if records(module.model) else modules.Transformer
    return True
