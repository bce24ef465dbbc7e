"""`from_pretrained`: a saved adapter with its base model and its tokenizer. No code that a file names is run."""

import copy
import fnmatch
import importlib.util
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch
import transformers as hf

from peft_kernels.checkpoint import base_model, files, origin
from peft_kernels.checkpoint.files import CheckpointError, Folder
from peft_kernels.checkpoint.loading import load
from peft_kernels.checkpoint.origin import Origin
from peft_kernels.models.adapters.task_heads import is_pooler
from peft_kernels.models.fuse import fuse
from peft_kernels.models.patch import hf_compat

_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_TOKENIZER = (*files.TOKENIZER, "vocab.txt", "vocab.json")
_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_ANY_FILE = ("*token*", "vocab*", "*.model", "*processor_config.json")  # of a tokenizer or a processor
_ODD_SIZE = 7919  # of no other tensor in a model


def load_tokenizer(name: str, **options: Any) -> Any:
    """None where there are no files for one. One without a padding token pads with its end token."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder with no tokenizer
        return None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_model(kind: Any, name: str, **options: Any) -> tuple[Any, list[str]]:
    """With the keys of the weights that were drawn at random."""
    model, loading = kind.from_pretrained(name, output_loading_info=True, trust_remote_code=False, **options)
    return model, [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]


def in_4_bits(kind: Any, name: str, dtype: torch.dtype) -> dict[str, Any]:
    """The options for NF4 with double quantisation, as in QLoRA. A head and a pooler stay as they are."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ImportError("a 4-bit base needs bitsandbytes: pip install 'peft-kernels[quantize]'")
    config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device("meta"):
        model = (
            kind(config) if issubclass(kind, hf.PreTrainedModel) else kind.from_config(config, trust_remote_code=False)
        )
    paths = [
        f"{path}.weight"
        for path, module in model.named_modules()
        if "weight" in dict(module.named_parameters("", False))
    ]
    inside, head = set(without_head(model, paths)), model.get_output_embeddings()
    kept = [key.removesuffix(".weight") for key in paths if key not in inside]
    kept += [path for path, module in model.named_modules() if module is head]
    settings = hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=kept,
    )  # fmt: skip
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return {"quantization_config": settings, "device_map": {"": device}}


def without_head(model: Any, keys: Iterable[str]) -> list[str]:
    inside = "" if model.base_model is model else f"{model.base_model_prefix}."
    return [key for key in keys if key.startswith(inside) and not is_pooler(key)]


def check_whole(name: str, made_up: list[str]) -> None:
    if made_up:
        raise ValueError(f"{name} lacks {len(made_up)} weights that its config calls for, such as {min(made_up)}")


def _config(name: str, hub: dict[str, Any]) -> Any:
    try:
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"the base model {name} cannot be opened ({str(error).splitlines()[0]}); say where it is with base=, or "
            "if it needs code of its own, load it yourself and call pk.load"
        ) from error
    if "/" in (attention := str(hf_compat.attention_name(config))):
        raise CheckpointError(f"{name} names the attention {attention!r}, which is code from a hub; call pk.load")
    return config


def _class(name: str | None, config: Any) -> Any:
    name = name or next(iter(config.architectures or ()), "AutoModel")
    if (kind := origin.class_named(name)) is None:
        raise CheckpointError(
            f"the adapter is for the class {name!r}, which is no model of transformers, and no code from a file is "
            "run; pass the class as model_class="
        )
    return kind


def _label_count(kind: Any, config: Any, tensors: files.Tensors) -> int | None:
    """The length of the saved tensor whose shape follows the number of labels."""
    config = copy.deepcopy(config)
    config.num_labels = _ODD_SIZE
    with torch.device("meta"):
        model = (
            kind(config) if issubclass(kind, hf.PreTrainedModel) else kind.from_config(config, trust_remote_code=False)
        )
    sized = (key for key, parameter in model.named_parameters() if parameter.shape[:1] == (_ODD_SIZE,))
    return next((len(tensors[key]) for key in sized if key in tensors), None)


def _base(saved: Origin, name: str, kind: Any, head: bool, options: dict[str, Any]) -> Any:
    config = _config(name, {key: options[key] for key in _HUB if key in options})
    kind, labels = kind or _class(saved.kind, config), dict(saved.labels) if head else {}
    if head and saved.is_pefts and (count := _label_count(kind, config, saved.tensors)) is not None:
        known = len(labels.get("id2label") or config.id2label)
        labels = labels if count == known else {"num_labels": count}
    model, made_up = load_model(kind, name, **{"ignore_mismatched_sizes": True} | labels | options)
    check_whole(name, [key for key in without_head(model, made_up) if key not in saved.tensors])
    has_head = any(key in made_up or key.startswith("heads.") for key in saved.tensors)  # the adapters library's name
    if head and not has_head and (rest := [key for key in made_up if not is_pooler(key)]):
        warnings.warn(f"neither {name} nor the adapter has {min(rest)}, which is random", stacklevel=3)
    if saved.is_pefts and isinstance(table := base_model.input_table(model), torch.nn.Embedding):
        keys = (f"{path}.weight" for path, module in model.named_modules() if module is table)
        if len(rows := saved.tensors.get(next(keys), table.weight)) != len(table.weight):  # peft saves a resized table
            model.resize_token_embeddings(len(rows), mean_resizing=False)
    return model


def _preprocessor(model: Any, folder: Path, name: str, hub: dict[str, Any]) -> Any:
    """From the folder where it has the files, and else the base's. A model of images or sound has a processor."""
    config = model.config
    has_text = hasattr(config.get_text_config(), "vocab_size")
    has_more = model.main_input_name != "input_ids" or any(hasattr(config, f"{m}_config") for m in ("vision", "audio"))
    needed = [names for names, wanted in ((_TOKENIZER, has_text), (_PROCESSOR, has_more)) if wanted]
    source, hub = (str(folder), {}) if all(files.find(folder, *names) for names in needed) else (name, hub)
    if Path(source).is_dir() and not any(fnmatch.filter(os.listdir(source), pattern) for pattern in _ANY_FILE):
        found = None
    elif has_more:
        found = hf.AutoProcessor.from_pretrained(source, trust_remote_code=False, **hub)
    else:
        found = load_tokenizer(source, **hub)
    if found is None:
        warnings.warn(f"neither {folder} nor {name} has a tokenizer or a processor, so None is returned", stacklevel=3)
    return found


def _set_padding(model: Any, tokenizer: Any, saved: int | None, is_run: bool) -> None:
    """A decoder's task head finds each row's last token by the padding's id, so the tokenizer has to pad with that."""
    config, is_tokenizer = model.config.get_text_config(), isinstance(tokenizer, hf.PreTrainedTokenizerBase)
    if saved is not None:
        config.pad_token_id = saved
        if is_tokenizer and tokenizer.pad_token_id != saved and 0 <= saved < len(tokenizer):
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(saved)
    elif is_tokenizer and (getattr(config, "pad_token_id", None) is None or (is_run and not model.can_generate())):
        config.pad_token_id = tokenizer.pad_token_id


def from_pretrained(
    folder: Folder,
    *,
    base: Folder | None = None,
    model_class: type | None = None,
    head: bool = True,
    check_base: bool = True,
    unpad: bool | Literal["always"] | None = None,
    fused_loss: bool | None = None,
    label_smoothing: float | None = None,
    share_prompts: bool | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Open a saved adapter on its base model, with its class and its labels. Returns the model and its tokenizer.

    The folder may be any that `load` takes, or a result of `peft-kernels train`. The model is in evaluation mode, and
    can train on. One of images or sound comes with its processor in the tokenizer's place.

    Args:
        base: the base model's name or folder, where that is not the recorded one.
        model_class: in place of the recorded class, which has to be one of transformers.
        head, check_base, unpad, fused_loss, label_smoothing, share_prompts: as for `load`.
        options: for transformers' `from_pretrained`, such as `dtype`, `device_map` or `quantization_config`.
    """
    if options.pop("trust_remote_code", False):
        raise ValueError("from_pretrained runs no code from a file; load the base yourself, and call pk.load")
    folder, step = Path(folder), {"unpad": unpad, "fused_loss": fused_loss, "label_smoothing": label_smoothing}
    step["share_prompts"] = share_prompts
    is_run = (folder / files.RUN).exists()
    if is_whole := is_run and files.holds_whole_model(folder):
        if base is not None or not head:
            raise ValueError(f"{'base' if head else 'head=False'} is given, but {folder} holds a whole model")
        saved = Origin(str(folder), None)
    else:
        saved = origin.read(folder, head)
    if not (name := saved.name if base is None else str(base)):
        raise CheckpointError(f"{folder} does not name its base model; say where that is with base=")
    if base is None and saved.revision is not None:
        options.setdefault("revision", saved.revision)
    if is_run and origin.spec_of_run(folder).get("quantize") and "quantization_config" not in options:
        options.setdefault("dtype", torch.bfloat16 if torch.cuda.is_available() else torch.float32)
        options = in_4_bits(model_class or origin.class_named(saved.kind), name, options["dtype"]) | options
    model = _base(saved, name, model_class, head, options)
    tokenizer = _preprocessor(model, folder, name, {key: options[key] for key in _HUB if key in options})
    _set_padding(model, tokenizer, saved.pad_token_id, is_run)
    given: dict[str, Any] = step if is_whole else step | {"head": head, "check_base": check_base}
    return (fuse(model, **given) if is_whole else load(model, folder, **given)).eval(), tokenizer
