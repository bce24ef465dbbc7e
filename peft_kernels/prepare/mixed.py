"""Training text in the old tokenisation and the new, so that a model learns both to mean the same."""

import random
from typing import Any

_FIELDS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
    "special_tokens_mask": "special_tokens_mask",
    "offset_mapping": "offsets",
}
_SAMPLES = "overflow_to_sample_mapping"


class MixedTokenizer:
    """Called like a tokenizer, it encodes each row with `new` with probability `share`, and otherwise with `old`.

    A row's pair and target go the same way as its text. Every other attribute is read from `new`, and set on both.
    """

    def __init__(self, old: Any, new: Any, share: float = 0.5, seed: int = 0) -> None:
        for name, tokenizer in (("old", old), ("new", new)):
            if not getattr(tokenizer, "is_fast", False):
                raise TypeError(f"{name} is a {type(tokenizer).__name__}; it must be a fast transformers tokenizer")
        if len(old) > len(new):
            raise ValueError(f"old has {len(old)} tokens and new has {len(new)}; new must be an expansion of old")
        if not 0 <= share <= 1:
            raise ValueError(f"share is {share}; it must be between 0 and 1")
        vars(self).update(old=old, new=new, share=share, _random=random.Random(seed))

    def __getattr__(self, name: str) -> Any:
        if name == "new" or name.startswith("__"):  # pickle and copy ask before there is any state
            raise AttributeError(name)
        return getattr(self.new, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.old, name, value)
            setattr(self.new, name, value)

    def __len__(self) -> int:
        return len(self.new)

    def __call__(
        self,
        text: Any = None,
        text_pair: Any = None,
        text_target: Any = None,
        text_pair_target: Any = None,
        **options: Any,
    ) -> Any:
        rows = text_target if text is None else text
        batched = isinstance(rows, list | tuple) and len(rows) > 0
        if not batched or (options.get("is_split_into_words") and isinstance(rows[0], str)):
            tokenizer = self.new if self._random.random() < self.share else self.old
            return tokenizer(text, text_pair, text_target, text_pair_target, **options)

        for name, other in {
            "text_pair": text_pair,
            "text_target": text_target,
            "text_pair_target": text_pair_target,
        }.items():
            if other is not None and (isinstance(other, str) or len(other) != len(rows)):
                raise ValueError(f"{name} must be a list with one item for each of the {len(rows)} rows")
        use_new = [self._random.random() < self.share for _ in rows]
        target_length = options.pop("max_target_length", None)
        target_options = options if target_length is None else options | {"max_length": target_length}
        if text is None:
            return self._encode(use_new, text_target, text_pair_target, target_options)
        batch = self._encode(use_new, text, text_pair, options)
        if text_target is not None:
            batch["labels"] = self._encode(use_new, text_target, text_pair_target, target_options)["input_ids"]
        return batch

    def _encode(self, use_new: list[bool], texts: Any, pairs: Any, options: dict[str, Any]) -> Any:
        from transformers import BatchEncoding

        side = options.get("padding_side") or self.new.padding_side
        found: list[tuple[int, Any]] = []  # (row, encoding); a row that overflows has several
        for tokenizer, wanted in ((self.old, False), (self.new, True)):
            if rows := [row for row, choice in enumerate(use_new) if choice == wanted]:
                columns = [[column[row] for row in rows] for column in (texts, pairs) if column is not None]
                part = tokenizer(*columns, **options | {"return_tensors": None, "padding_side": side})
                found += zip([rows[i] for i in part.get(_SAMPLES, range(len(rows)))], part.encodings, strict=True)
        found.sort(key=lambda item: item[0])
        encodings = [encoding for _, encoding in found]

        if options.get("padding") in (True, "longest"):  # each part has its own longest so far
            width = max(map(len, encodings))
            for encoding in encodings:
                encoding.pad(width, direction=side, pad_id=self.new.pad_token_id, pad_token=self.new.pad_token)
        data = {key: [getattr(e, field) for e in encodings] for key, field in _FIELDS.items() if key in part}
        others = {"length": [len(e) for e in encodings], _SAMPLES: [row for row, _ in found]}
        data |= {key: values for key, values in others.items() if key in part}
        return BatchEncoding(data, encodings, tensor_type=options.get("return_tensors"))
