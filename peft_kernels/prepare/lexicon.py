"""A tokenizer seen as whole words: how it cuts them, and a copy in which more of them are one token.

New words go into the tokenizer model's own vocabulary, where they match at the start of a word only; `add_tokens`
would cut longer words around them. The copy is of transformers' generic class, which loads tokenizer.json as it is.
"""

import json
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from peft_kernels.prepare import tokenizer_json, unsplit_bpe

_LEAD = "a "  # puts a word inside running text
_LONGEST = 100  # characters, where the model sets no limit of its own
_NO_WORD = re.compile("[\\s\ufffd\ud800-\udfff]")
_CLOSING = re.compile(r"(?<=\S)[.,;:!?)\]\"'”’»…]+(?!\S)")
_SETTINGS = (
    "add_prefix_space",
    "chat_control_tokens",
    "chat_template",
    "clean_up_tokenization_spaces",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "response_template",
    "sanitize_control_tokens",
    "split_special_tokens",
    "truncation_side",
)
_PYTHON_STEPS = ("__call__", "_encode_plus", "_switch_to_target_mode", "_pad", "_decode", "convert_tokens_to_string")
# Beside the config.json of some model types, AutoTokenizer overrules the saved class unless there is an auto_map. It
# follows this one only under trust_remote_code=True, and the error for the missing file then says what to do.
_KEEP_CLASS = {"AutoTokenizer": [None, "load_this_tokenizer_without_trust_remote_code.TokenizersBackend"]}


class Entry(NamedTuple):
    word: str  # normalised, as readable text with no marker
    pieces: tuple[int, ...]  # its ids at the start of a word inside running text
    unknown: bool  # the pieces hold the unknown token, or leave characters out where there is no such token


def _check_class(tokenizer: Any) -> None:
    from transformers import TokenizersBackend

    kind = type(tokenizer)
    if not isinstance(tokenizer, TokenizersBackend):
        raise TypeError(
            f"tokenizer is a {kind.__name__}; it must be a fast transformers tokenizer, such as AutoTokenizer's or "
            "PreTrainedTokenizerFast(tokenizer_object=...)"
        )
    own = [name for name in _PYTHON_STEPS if getattr(kind, name, None) is not getattr(TokenizersBackend, name, None)]
    if tokenizer.pad_token_type_id != 0:
        own.append("pad_token_type_id")
    if own:
        raise ValueError(f"{kind.__name__} is not supported: a tokenizer.json cannot hold its own {', '.join(own)}")


def _settings(tokenizer: Any, model_type: str | None) -> dict[str, Any]:
    """What the generic class needs besides tokenizer.json. It saves again whatever it was given."""
    from transformers.models.auto import tokenization_auto as auto

    settings = {name: value for name in _SETTINGS if (value := getattr(tokenizer, name, None)) is not None}
    if isinstance(templates := settings.get("chat_template"), dict):
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    named = tokenizer.special_tokens_map
    settings |= {name: str(token) for name, token in named.items() if name.endswith("_token")}
    if others := {name: str(token) for name, token in named.items() if not name.endswith("_token")}:
        settings["model_specific_special_tokens"] = others
    if tokenizer.extra_special_tokens:
        settings["extra_special_tokens"] = [str(token) for token in tokenizer.extra_special_tokens]
    overruled = (
        model_type in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
        and auto.TOKENIZER_MAPPING_NAMES[model_type] != "TokenizersBackend"
    )
    if overruled or tokenizer.init_kwargs.get("auto_map") == _KEEP_CLASS:
        settings["auto_map"] = _KEEP_CLASS
    return json.loads(json.dumps(settings))  # shares no list with the tokenizer


def _any_of(tokens: Iterable[tuple[str, bool]]) -> re.Pattern[str]:
    """Matches added tokens, given as their text and whether they must stand alone. The longest wins."""
    ordered = sorted((token for token in tokens if token[0]), key=lambda token: -len(token[0]))
    choices = [rf"(?<!\w){re.escape(text)}(?!\w)" if alone else re.escape(text) for text, alone in ordered]
    return re.compile("|".join(choices) or "(?!)")


class Lexicon:
    """The words of a fast tokenizer: BPE, or a WordPiece, Unigram or WordLevel that cuts text at spaces.

    Give the model's `config.model_type` if the tokenizer may be saved beside its config.json: for "qwen2" and a few
    others, AutoTokenizer would otherwise load it with a class that drops the new words.
    """

    def __init__(self, tokenizer: Any, model_type: str | None = None) -> None:
        from tokenizers.decoders import ByteLevel

        _check_class(tokenizer)
        self._backend = backend = tokenizer.backend_tokenizer
        self._normalizer, self._pre_tokenizer, self._model = backend.normalizer, backend.pre_tokenizer, backend.model
        self._json = backend.to_str()
        self._settings = _settings(tokenizer, model_type)
        self.size: int = max(backend.get_vocab().values(), default=-1) + 1

        spec = self._spec()
        model = spec["model"]
        self._kind: str = model["type"]
        self._longest: int = model.get("max_input_chars_per_word", _LONGEST)
        self._suffix_mark: str = model.get("continuing_subword_prefix") or ""
        self._unknown = self._model.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        self._drops_characters = self._kind == "BPE" and self._unknown is None and not model["byte_fallback"]
        self._bytes = ByteLevel() if '"ByteLevel"' in json.dumps([spec["normalizer"], spec["pre_tokenizer"]]) else None

        added = spec["added_tokens"]
        self._added = {token["id"]: token["content"] for token in added}
        self._raw_added = _any_of((t["content"], t["single_word"]) for t in added if not t["normalized"])
        self._normal_added = _any_of(
            (self._normalize(t["content"]), t["single_word"]) for t in added if t["normalized"]
        )

        self._word_cutter: Any = None  # where the tokenizer itself cuts no words
        probe = self._cut(self._normalize(_LEAD + "b"))
        if self._kind == "BPE" and self._bytes is None and len(probe) == 1:
            self._word_cutter = unsplit_bpe.word_cutter(probe[0][-2])
            probe = self._cut(self._normalize(_LEAD + "b"))
        if len(probe) != 2:
            raise ValueError(
                f"this {self._kind} tokenizer is not supported: it does not cut text into words at spaces ('a b' "
                f"gives {probe}), so no word can be made one token"
            )
        self._marker = probe[1][:-1]
        if self._kind == "Unigram" and not self._marker:
            raise ValueError(
                "this Unigram tokenizer is not supported: it does not mark the start of a word, as Metaspace does, so "
                "a new word would match inside others"
            )
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if self._kind == "BPE" and model[option]:
                raise ValueError(f"a BPE tokenizer with {option}={model[option]!r} is not supported")

    def split(self, text: str) -> list[str]:
        """The text's words in the form of `Entry.word`. Added and special tokens are left out."""
        parts = (part for raw in self._raw_added.split(text) for part in self._normal_added.split(self._normalize(raw)))
        spellings = [spelling for part in parts for spelling in self._cut(part)]
        text = self._readable((" " if self._bytes is None else "Ġ").join(spellings))
        if self._kind == "Unigram":  # it cuts at spaces alone, and "fibrosis," is no word of its own
            text = _CLOSING.sub(r" \g<0>", text)
        return text.split()

    def follows_spaces(self, word: str) -> bool:
        """Where a token marks the space before it, one for "%)" or "." would hardly ever match."""
        return not self._marker or any(map(str.isalpha, word))

    def look_up(self, words: Sequence[str]) -> list[Entry | None]:
        """None stands for a word that is not one token and cannot become one."""
        return [found and found[1] for found in map(self._find, _listed(words))]

    def with_words(self, words: Sequence[str]) -> Any:
        """A new tokenizer in which `words[i]` is the token `size + i`."""
        from transformers import TokenizersBackend

        spellings: dict[str, tuple[int, ...]] = {}
        words = _listed(words)
        for word in words:
            if (found := self._find(word)) is None:
                raise ValueError(f"words holds {word!r}, which this tokenizer cannot make one token")
            spelling, entry = found
            if entry.word != word:
                raise ValueError(f"words holds {word!r}, which the tokenizer normalises; give {entry.word!r}")
            if len(entry.pieces) == 1 and not entry.unknown:
                raise ValueError(f"words holds {word!r}, which is already the token {entry.pieces[0]}")
            if spelling in spellings:
                raise ValueError(f"words holds {word!r} twice")
            spellings[spelling] = entry.pieces

        spec = self._spec()
        if self._word_cutter is not None:
            unsplit_bpe.isolate(spec, self._model, list(spellings))
        elif self._kind == "BPE" and not spec["model"]["ignore_merges"]:
            tokenizer_json.retire(spec, [entry for entry in spec["model"]["vocab"] if self._is_stranded(entry)])
        tokenizer_json.extend(spec, spellings, self.size)
        with tempfile.TemporaryDirectory() as folder:  # a tokenizer_object would be parsed twice
            (path := Path(folder, "tokenizer.json")).write_bytes(_dump(spec))
            expanded = TokenizersBackend(tokenizer_file=str(path), **json.loads(_dump(self._settings)))
        self._verify(expanded.backend_tokenizer, words)
        return expanded

    def files(self) -> dict[str, bytes]:
        """The files from which AutoTokenizer loads this tokenizer, by name."""
        tokenizer_json.steady_scores(spec := self._spec())
        config = dict(sorted({**self._settings, "tokenizer_class": "TokenizersBackend"}.items()))
        return {"tokenizer.json": _dump(spec), "tokenizer_config.json": _dump(config, indent=1)}

    def _spec(self) -> tokenizer_json.Spec:
        return json.loads(self._json) | {"padding": None, "truncation": None}  # left over from the last call

    def _normalize(self, text: str) -> str:
        return text if self._normalizer is None else self._normalizer.normalize_str(text)

    def _cut(self, normal: str) -> list[str]:
        """The stretches that can be a token each, in the vocabulary's spelling."""
        stretches = [normal]
        for cutter in (cutter for cutter in (self._pre_tokenizer, self._word_cutter) if cutter is not None):
            stretches = [spelling for own in stretches for spelling, _ in cutter.pre_tokenize_str(own)]
        return stretches

    def _readable(self, spelling: str) -> str:
        """The marker becomes a space."""
        if self._bytes is not None:
            return self._bytes.decode([spelling])
        return spelling.replace(self._marker, " ") if self._marker else spelling

    def _spell(self, word: str) -> str | None:
        if _NO_WORD.search(word) or self._raw_added.search(_LEAD + word):
            return None
        normal = self._normalize(_LEAD + word)
        if self._normal_added.search(normal) or len(cut := self._cut(normal)) != 2:
            return None
        if self._word_cutter is not None and not cut[1][1:2].isalpha():
            return None
        continues = self._suffix_mark and cut[1].startswith(self._suffix_mark)
        return cut[1] if cut[1].startswith(self._marker) and not continues else None

    def _find(self, given: str) -> tuple[str, Entry] | None:
        """The word's spelling in the vocabulary, and its entry."""
        if (spelling := self._spell(given)) is None:
            return None
        word = self._readable(spelling[len(self._marker) :])
        if not 0 < len(word) <= self._longest or (word != given and self._spell(word) != spelling):
            return None
        try:
            tokens = self._model.tokenize(spelling)
        except Exception as error:  # the library raises no narrower class
            if self._unknown is None and "unk" in str(error).lower():
                return None  # it needs an unknown token that the model lacks
            raise
        pieces = tuple(token.id for token in tokens)
        if not pieces or any(piece in self._added and piece != self._unknown for piece in pieces):
            return None
        dropped = self._drops_characters and "".join(token.value for token in tokens) != spelling
        unknown = dropped or self._unknown in pieces
        if (unknown or len(pieces) > 1) and self._backend.token_to_id(spelling) is not None:
            return None  # an entry that the model never reaches has taken the spelling
        return spelling, Entry(word, pieces, unknown)

    def _is_stranded(self, entry: str) -> bool:
        """Whether a word can be spelled as this BPE entry, although the merges cut it otherwise."""
        if [token.value for token in self._model.tokenize(entry)] == [entry]:
            return False
        if self._model.token_to_id(entry) in self._added:
            return False
        text = self._readable(entry)
        return any(entry in self._cut(self._normalize(lead + text)) for lead in ("", "a", "."))

    def _verify(self, backend: Any, words: Sequence[str]) -> None:
        encodings = backend.encode_batch_fast([_LEAD + word for word in words], add_special_tokens=False)
        lead = backend.encode(_LEAD.strip(), add_special_tokens=False).ids
        for index, (word, encoding) in enumerate(zip(words, encodings, strict=True), self.size):
            if encoding.ids != [*lead, index]:
                raise RuntimeError(f"{word!r} became the tokens {encoding.ids[len(lead) :]}, not the token {index}")
        for index, content in self._added.items():
            if backend.token_to_id(content) != index:
                raise RuntimeError(f"the added token {content!r} lost its id {index}")
            if self._kind != "BPE" and self._model.token_to_id(content) is not None:
                continue
            # The model now knows the token too, and must not find it where it did not match before.
            for text in (f"{content}s", f"a{content}", content.upper(), content.lower(), content.title()):
                was, now = (b.encode(text, add_special_tokens=False).ids for b in (self._backend, backend))
                if index in now and index not in was:
                    raise ValueError(
                        f"the added token {content!r} must move into the vocabulary to keep its id, and would then "
                        f"match in {text!r}; add it after the new words"
                    )


def _listed(words: Sequence[str]) -> list[str]:
    if isinstance(words, str):
        raise TypeError(f"words is the string {words!r}; give a list of words")
    words = list(words)
    for word in words:
        if not isinstance(word, str):
            raise TypeError(f"words holds the {type(word).__name__} {word!r}; give strings")
    return words


def _dump(content: Any, indent: int | None = None) -> bytes:
    return json.dumps(content, ensure_ascii=False, indent=indent).encode()
