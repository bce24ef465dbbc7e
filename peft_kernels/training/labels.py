"""Labels as people type them: numbers, a spreadsheet's errors, and spellings that look alike."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_WITH_COMMA, _THOUSANDS = re.compile(r"[+-]?[0-9]+,[0-9]+"), re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_FAILURES = (  # in English, German, French, Spanish and Portuguese, Italian, Dutch, and Swedish
    "VALUE|REF|NAME|NUM|NULL|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|ERROR|WERT|BEZUG|ZAHL|ÜBERLAUF|VALEUR|NOM|"
    "NOMBRE|NUL|VALOR|NULO|NOME|NÚM|VALORE|RIF|NULLO|WAARDE|VERW|NAAM|GETAL|LEEG|VÄRDEFEL|REFERENS|NAMN|SAKNAS"
)
_ERROR = re.compile(rf"#(N/[ABDV]|NV|[¡¿]?([A-Z]+/0|{_FAILURES})[!?]|GETTING_DATA)|Err:5[0-9]{{2}}")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\xad"))


def is_error(cell: object) -> bool:
    """Whether it is what a spreadsheet saves for a formula that failed."""
    return isinstance(cell, str) and bool(_ERROR.fullmatch(cell.strip()))


def number(label: str, comma: bool = False) -> float | None:
    """With `comma`, that may be the decimal mark, unless it could part thousands."""
    label = label.replace("\u2212", "-")
    if comma and _WITH_COMMA.fullmatch(label) and not _THOUSANDS.fullmatch(label):
        label = label.replace(",", ".")
    return float(label) if _NUMBER.fullmatch(label) and len(label) < 100 else None


def _same(label: str) -> str:
    """Equal for labels that differ in what nobody sees or means: the Unicode form, the kind of space, or a final .0."""
    label = " ".join(unicodedata.normalize("NFC", label).translate(_INVISIBLE).split())
    return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", label)


def _similar(label: str) -> str:
    """Equal also for those that may be meant to differ."""
    value = number(label)
    folded = unicodedata.normalize("NFKC", _same(label)).casefold().replace("\u2019", "'")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded) if value is None else repr(value)


def _groups(labels: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    found = defaultdict(list)
    for label in labels:
        found[key(label)].append(label)
    return [group for group in found.values() if len(group) > 1]


def _listed(groups: list[list[str]]) -> str:
    shown = "; ".join(" and ".join(map(ascii, group[:3])) for group in groups[:3])
    return shown + f"; and {len(groups) - 3:,} more" * (len(groups) > 3)


def merged(counts: Counter[str], path: str, say: Callable[[str], None]) -> dict[str, str]:
    """From each rarer spelling of a label to its most common one."""
    groups = _groups(sorted(counts, key=lambda label: (-counts[label], label)), _same)
    spellings = {label: group[0] for group in groups for label in group[1:]}
    if groups:
        say(f"{path}: spellings that are taken as one label, the first: {_listed(groups)}")
    if alike := _groups(sorted(counts.keys() - spellings.keys()), _similar):
        say(f"{path}: labels that look alike and are kept apart; if they are one, spell them so: {_listed(alike)}")
    return spellings


def as_known(labels: Iterable[str], known: Iterable[str]) -> Mapping[str, str]:
    """From each label that training spelt in another way to that way, where only one fits."""
    found, known = dict[str, str](), set(known)
    for key in (_similar, _same):
        counts, by_key = Counter(map(key, known)), {key(label): label for label in known}
        found |= {own: by_key[key(own)] for own in labels if own not in known and counts[key(own)] == 1}
    return found
