"""Conversations in a cell, as OpenAI, TRL and ShareGPT write them."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Message = dict[str, Any]
ASSISTANT = "assistant"
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "model", "bot"), ASSISTANT),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation"), "tool"),
}
OBJECTS = re.compile(r"\s*\[\s*\{")
_BEGINS = re.compile(r"""\s*\[\s*\{.{0,100000}?["'](?:role|from)["']\s*:""", re.S)


class Chat(NamedTuple):
    messages: list[Message]  # each with a role and a content, and whatever else it had, such as tool calls
    tools: list[Any] | None = None

    @property
    def answers(self) -> list[int]:
        """The turns that have a loss."""
        return [index for index, own in enumerate(self.messages) if own["role"] == ASSISTANT and own.get("weight", 1)]

    @property
    def answer(self) -> str | None:
        """The last one's text."""
        return self.messages[answers[-1]]["content"] if (answers := self.answers) else None

    def unanswered(self) -> "Chat":
        """Without the answer at its end, if it has one."""
        answered = len(self.messages) > 1 and self.messages[-1]["role"] == ASSISTANT
        return self._replace(messages=self.messages[:-1]) if answered else self

    def answered(self) -> "Chat":
        """Up to its last answer."""
        return self._replace(messages=self.messages[: self.answers[-1] + 1])


def is_conversation(cell: object) -> bool:
    return isinstance(cell, str) and bool(_BEGINS.match(cell))


def listed(cell: str) -> list[Any]:
    """Of JSON, or as Python prints it, which is what pandas puts into a CSV."""
    try:
        found = ast.literal_eval(cell.strip()) if re.match(r"\s*\[\s*\{'", cell) else json.loads(cell)
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"is no valid list ({error})") from error
    if not isinstance(found, list):
        raise ValueError("is no list")
    return found


def without_nulls(value: Any) -> Any:
    """Parquet gives every object in a column the fields of all the others."""
    if isinstance(value, dict):
        return {name: without_nulls(own) for name, own in value.items() if own is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _object(value: Any, what: str) -> dict[str, Any]:
    """OpenAI writes one as JSON text."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"has {what} {value!r:.40}, which is no valid JSON") from error
    if not isinstance(found, dict):
        raise ValueError(f"has {what} {value!r:.40}, which is no object")
    return found


def with_arguments(call: dict[str, Any], form: Callable[[Any], Any]) -> dict[str, Any]:
    """A tool call, with its arguments in another form."""
    if isinstance(call.get("function"), dict):
        return call | {"function": with_arguments(call["function"], form)}
    return call | {"arguments": form(call.get("arguments") or {})}


def tools_in(cell: str | list[str] | None) -> list[Any] | None:
    return [_object(tool, "the tool") for tool in (listed(cell) if isinstance(cell, str) else cell or ())] or None


def _calls(calls: Any) -> list[dict[str, Any]]:
    calls = listed(calls) if isinstance(calls, str) else calls if isinstance(calls, list) else [calls]
    return [with_arguments(_object(one, "the tool call"), lambda own: _object(own, "the arguments")) for one in calls]


def _text(content: Any) -> str:
    if not isinstance(content, list):
        if isinstance(content, dict):
            raise ValueError("has a turn whose content is an object; make it text")
        return content if isinstance(content, str) else "" if content is None else json.dumps(content)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("has a turn with parts that are not text, such as images")
    return "".join(part["text"] for part in content)


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ValueError(f"has the turn {turn!r:.40}, which is no object")
    rest = {name: value for name, value in turn.items() if value is not None}  # Parquet gives every turn every field
    role, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", None))
    if str(role).strip().lower() not in _ROLES:
        raise ValueError(f"has the role {role!r}; use system, user, assistant or tool")
    if calls := _calls(rest.pop("tool_calls", [])):
        rest["tool_calls"] = calls
    elif content is None:
        raise ValueError(f"has a turn of {role!r} with no content")
    return {"role": _ROLES[role.strip().lower()], "content": _text(content), **rest}


def messages_in(cell: str, role: str) -> list[Message]:
    """Plain text is one turn in that role. Raises a ValueError that lacks the place."""
    return list(map(_message, listed(cell))) if is_conversation(cell) else [{"role": role, "content": cell}]
