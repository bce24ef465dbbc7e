"""Tiny inputs for a model of any kind."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from peft_kernels.models.patch.hf_compat import Arguments
from peft_kernels.models.spec import probe

ROWS, TOKENS, DECODER_TOKENS = 2, 7, 5  # primes, so that an axis is told by its size
_SAMPLES, _FRAMES = 2400, 44  # of sound


def _special(config: Any) -> list[Any]:
    owners = config, config.get_text_config()
    return [value for own in owners for name, value in vars(own).items() if "token_i" in name]


def _size(config: Any) -> int:
    size: int = config.get_text_config().vocab_size
    return min(size, getattr(config, "decoder_vocab_size", None) or size)


def random_ids(config: Any, rows: int, length: int) -> Tensor:
    """Ordinary words, the same at every call. Most vocabularies list the frequent ones first, so Zipf's law draws them.

    Every other row begins with the token that starts a text, if there is one.
    """
    text, special = config.get_text_config(), [token for token in _special(config) if type(token) is int]
    words = (every := torch.arange(_size(config)))[~torch.isin(every, torch.tensor(special, dtype=torch.long))]
    exponents = (1 + torch.rand(rows, length, generator=torch.Generator().manual_seed(0), dtype=torch.float32)) / 2
    ids = words[(len(words) ** exponents).long() - 1]
    if type(first := getattr(text, "bos_token_id", None)) is int and 0 <= first < len(every):
        ids[1::2, 0] = first
    return ids


def with_special_tokens(config: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """An encoder-decoder's inputs, with the encoder's last token and the decoder's first as every real row has them.

    The one draws much of the attention, and the other's query is like no word's.
    """
    for name, position, key in ("input_ids", -1, "eos_token_id"), ("decoder_input_ids", 0, "decoder_start_token_id"):
        if name in inputs and type(token := getattr(config, key, None)) is int and 0 <= token < _size(config):
            inputs = inputs | {name: inputs[name].clone()}
            inputs[name][:, position] = token
    return inputs


def token_ids(config: Any, real: Tensor) -> Tensor:
    """Ordinary words where `real` is true, and padding elsewhere."""
    text, special = config.get_text_config(), _special(config)
    words = torch.tensor([token for token in range(min(text.vocab_size, 16)) if token not in special])
    ids = words[torch.arange(real.numel()).view_as(real) % len(words)]
    return ids.masked_fill(~real, max(getattr(text, "pad_token_id", None) or 0, 0))


def _text(config: Any, length: int, side: str = "") -> Arguments:
    real = torch.arange(length) < torch.tensor([length, length - 3])[:, None]
    ids, end = token_ids(config, real), getattr(config, "eos_token_id", None)
    if config.is_encoder_decoder and type(end) is int and end < config.get_text_config().vocab_size:
        ids[range(ROWS), real.sum(1) - 1] = end  # their classifiers look for it
    return {f"{side}input_ids": ids, f"{side}attention_mask": real.long()}


def _pair(size: Any) -> list[int]:
    return list(size) if isinstance(size, (tuple, list)) else [size] * 2


def _images(config: Any) -> Iterator[Arguments]:
    """A few patches first, which a model that interpolates its positions takes."""
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    sizes = [_pair(getattr(config, "image_size", None) or 64)]
    if isinstance(patch := getattr(config, "patch_size", None), int):
        sizes.insert(0, [6 * patch] * 2)
    for sides in sizes:
        yield {"pixel_values": probe.values(ROWS, getattr(config, "num_channels", 3), *sides).contiguous()}


def _sounds(config: Any, name: str) -> Iterator[Arguments]:
    config = getattr(config, "encoder", config)
    names = "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"
    bins = next(filter(None, (getattr(config, name, None) for name in names)), 80)
    frames = getattr(config, "max_length", None) or _FRAMES
    shapes = (_SAMPLES,), (frames, bins), (bins, 2 * getattr(config, "max_source_positions", _FRAMES))
    for shape in shapes[name != "input_values" :]:
        yield {name: probe.values(ROWS, *shape).contiguous()}


def _of_encoder(model: PreTrainedModel, names: set[str]) -> Iterator[Arguments]:
    config, main = model.config, model.main_input_name
    reads_text = "input_ids" in names and hasattr(config.get_text_config(), "vocab_size")
    text = {name: t for name, t in _text(config, TOKENS).items() if name in names} if reads_text else {}
    if text and (main == "input_ids" or main not in names):
        yield text
    if "pixel_values" in names:
        yield from (text | image for image in _images(config))
    for name in sorted(names & {"input_values", "input_features"}):
        yield from (text | sound for sound in _sounds(config, name))


def examples(model: PreTrainedModel) -> Iterator[Arguments]:
    """To be tried in turn. Text alone comes first, so that of a multimodal model the language model runs."""
    names, rest = set(inspect.signature(type(model).forward).parameters), {}
    if "decoder_input_ids" in names:
        rest = {name: t for name, t in _text(model.config, DECODER_TOKENS, "decoder_").items() if name in names}
    for inputs in _of_encoder(model, names):
        yield inputs | rest | ({"use_cache": False} if "use_cache" in names else {})
