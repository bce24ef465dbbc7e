"""A program written against a release works in every later one, so no line of public_api.txt may go or change.

After adding something public, run `python tests/test_public_api.py`. It only ever adds lines.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
import sys
import typing
from pathlib import Path
from unittest import mock

import pytest

from peft_kernels import cli

LIST = Path(__file__).with_name("public_api.txt")
MODULES = [f"peft_kernels{name}" for name in ("", ".ops", ".nn", ".prepare", ".training", ".methods")]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("peft_kernels")


def shown(value):
    """Without addresses or private modules, which may change."""
    return f"<{value.__name__}>" if inspect.isroutine(value) or inspect.isclass(value) else repr(value)


def parameters(path, function, bound=False):
    for position, each in enumerate(list(inspect.signature(function).parameters.values())[bound:]):
        kind = each.kind.description
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):  # no caller can use the name
            yield f"{path}({'*' if each.kind is each.VAR_POSITIONAL else '**'}): {kind}"
        else:
            place = "" if each.kind is each.KEYWORD_ONLY else f" {position}"
            default = "required" if each.default is each.empty else f"default {shown(each.default)}"
            yield f"{path}({each.name}): {kind}{place}, {default}"


def classes_in(hint):
    if inspect.isclass(hint) and is_ours(hint):
        yield hint
    for part in typing.get_args(hint):
        yield from classes_in(part)


def returned(function):
    hint = inspect.signature(function).return_annotation
    return classes_in(eval(hint, inspect.unwrap(function).__globals__) if isinstance(hint, str) else hint)


def members(path, cls, results):
    for base in (base for base in cls.__mro__ if base.__module__ in ("builtins", "torch.nn.modules.module")):
        if base is not object:
            yield f"{path}: subclass of {base.__name__}"
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for name in (name for name in fields or getattr(cls, "_fields", ()) if not name.startswith("_")):
        yield f"{path}.{name}: field" + ("" if fields else f" {cls._fields.index(name)}")  # a tuple unpacks
        results += classes_in(typing.get_type_hints(cls)[name])
    for name in {name for base in filter(is_ours, cls.__mro__) for name in vars(base)}.difference(fields):
        member = inspect.getattr_static(cls, name)
        if name.startswith("_") and name not in ("__call__", "__len__", "__iter__", "__getitem__", "__contains__"):
            continue
        if getter := getattr(member, "fget", None) or getattr(member, "func", None):
            yield f"{path}.{name}: property"
            results += returned(getter)
        elif inspect.isfunction(function := getattr(member, "__func__", member)):
            yield f"{path}.{name}: {'method' if function is member else type(member).__name__}"
            yield from parameters(f"{path}.{name}", function, bound=not isinstance(member, staticmethod))
            results += returned(function)


def library():
    seen, results = {}, []
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield f"{path}: {'class' if inspect.isclass(value) else 'function' if callable(value) else 'name'}"
            if seen.setdefault(value, path) != path:
                yield f"{path}: the same as {seen[value]}"
            elif inspect.isclass(value):
                if not issubclass(value, BaseException) or is_ours(value.__init__):
                    yield from parameters(path, value)
                yield from members(path, value, results)
            elif callable(value):
                yield from parameters(path, value)
                results += returned(value)
    for cls in results:  # it grows. Programs read these, and neither import nor construct them.
        if cls not in seen:
            seen[cls] = f"result {cls.__name__}"
            yield from members(seen[cls], cls, results)


def flags(parser):
    yield f"{parser.prog}: command"
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif not isinstance(action, argparse._HelpAction):
            kind = type(action).__name__.strip("_").removesuffix("Action")
            kind += "".join(f", {key} {value}" for key in ("nargs", "const") if (value := getattr(action, key)))
            for name in action.option_strings or [f"argument {positionals.index(action)}"]:
                default = "required" if action.required else f"default {shown(action.default)}"
                yield f"{parser.prog} {name}: {kind}, {default}"
                yield from (f"{parser.prog} {name}: choice {choice}" for choice in action.choices or ())


def commands():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        mock.patch("torch.cuda.is_available", return_value=False),  # it decides the default device
        pytest.raises(SystemExit),
    ):
        cli.main([])
    return flags(parse.call_args.args[0])


def breaks(listed, found):
    """What would stop a program that was written against `listed`."""
    owners = {line.partition(": ")[0] for line in listed}
    faults = [f"gone or changed: {line}" for line in sorted(listed - found)]
    for line in sorted(found - listed):
        if line.endswith(", required") and re.match(r".*?(?=\(| -| argument )", line)[0] in owners:
            faults.append(f"newly required: {line}")
    return faults


def check(listed, found):
    faults, new = breaks(listed, found), sorted(found - listed)
    assert not faults, "\n".join(["Programs would break. Restore what went, and give what is new a default.", *faults])
    assert not new, "\n".join(["Public, but not listed. If it is to stay, run python tests/test_public_api.py", *new])


def test_the_public_interface_is_the_listed_one():
    check(set(LIST.read_text(encoding="utf-8").splitlines()), {*library(), *commands()})


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (lambda a: None, r"gone or changed: f\(b\)"),
        (lambda a, b=2: None, r"gone or changed: f\(b\)"),
        (lambda a, *, b=1: None, r"gone or changed: f\(b\)"),
        (lambda a, c=0, b=1: None, r"gone or changed: f\(b\)"),
        (lambda a, b=1, *, c: None, r"newly required: f\(c\)"),
        (lambda a, b=1, c=0: None, r"not listed.*test_public_api.py\s+f\(c\)"),
    ],
    ids=["removed", "default", "kind", "position", "required", "unlisted"],
)
def test_a_changed_signature_is_noticed(later, words):
    with pytest.raises(AssertionError, match=words):
        check(*({"f: function", *parameters("f", function)} for function in (lambda a, b=1: None, later)))


def test_a_lost_choice_and_a_required_flag_are_noticed():
    old, new = argparse.ArgumentParser("tool"), argparse.ArgumentParser("tool")
    old.add_argument("--mode", choices=["a", "b"])
    new.add_argument("--mode", choices=["a", "c"])
    new.add_argument("--out", required=True)
    expected = ["gone or changed: tool --mode: choice b", "newly required: tool --out: Store, required"]
    assert breaks(set(flags(old)), set(flags(new))) == expected


if __name__ == "__main__":
    found = {*library(), *commands()}
    if faults := breaks(set(LIST.read_text(encoding="utf-8").splitlines()), found):
        sys.exit("\n".join(faults))
    LIST.write_text("".join(f"{line}\n" for line in sorted(found)), encoding="utf-8")
