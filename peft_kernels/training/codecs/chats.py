"""Conversations through the model's chat template, with the loss on the assistant's turns.

A turn is found by rendering the conversation again with a mark in its place, so a template needs no `generation` tags,
and may rewrite earlier turns.
"""

import functools
import json
import os
import re
from collections.abc import Sequence

import jinja2
from torch.utils._pytree import tree_map_only

from peft_kernels.ops.linear_cross_entropy.call import IGNORED
from peft_kernels.training.batching import Features
from peft_kernels.training.codecs.texts import Continuations
from peft_kernels.training.codecs.tokenising import beginning
from peft_kernels.training.conversations import ASSISTANT, Chat, Message, with_arguments
from peft_kernels.training.examples import Example

_MARK, _ESCAPE = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode keeps for a program's own use
_ESCAPED = re.compile(f"{_ESCAPE}(\\d+){_ESCAPE}")
_CHECKED_WORDS = 50  # of an answer, to tell whether the template writes it whole
Span = tuple[int, int]


def _common(one: str, other: str) -> int:
    """The characters that they begin with alike."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


class Chats(Continuations):
    def _render(self, chat: Chat, messages: Sequence[Message], prompt: bool = False) -> str:
        if self.tokenizer.chat_template is None:
            raise ValueError("the model's tokenizer has no chat template; use the model's instruction-tuned version")
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat.tools, add_generation_prompt=prompt, tokenize=False
            )
        except (jinja2.TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages[:6])
            which = f"a conversation of {roles}, which ends with {messages[-1]['content']!r:.40}"
            raise ValueError(f"the model's chat template refuses {which}: {error}") from error

    @functools.cached_property
    def _special(self) -> list[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return sorted({*added, *self.tokenizer.all_special_tokens, _MARK, _ESCAPE}, key=lambda name: (-len(name), name))

    @functools.cached_property
    def _special_names(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._special)))

    @functools.cached_property
    def _after_an_answer(self) -> str:
        messages = [{"role": "user", "content": "Hello"}, {"role": ASSISTANT, "content": _MARK}]
        return self._render(Chat(messages), messages).rpartition(_MARK)[2].rstrip()

    @functools.cached_property
    def _end_of_turn(self) -> int | None:
        ids = self.tokenizer(self._after_an_answer, add_special_tokens=False)["input_ids"]
        return next((token for token in ids if token in self.tokenizer.added_tokens_decoder), None)

    @functools.cached_property
    def _closing(self) -> str:
        """What the template puts after an answer, up to the token that ends the turn."""
        token = self.tokenizer.added_tokens_decoder.get(self._end_of_turn)
        return "".join(self._after_an_answer.partition(token.content)[:2]) if token else self._after_an_answer

    @functools.cached_property
    def _takes_json_text(self) -> bool:
        """For a tool call's arguments. Such a template fails on an object, or prints it as Python does."""
        call = {"type": "function", "id": "a" * 9, "function": {"name": "f", "arguments": {"probe": "x"}}}
        messages: list[Message] = [{"role": "user", "content": "Hello"}]
        messages.append({"role": ASSISTANT, "content": "", "tool_calls": [call]})
        try:
            return "{'probe'" in self._render(Chat(messages), messages)
        except ValueError:
            return True

    @property
    def ends(self) -> list[int]:
        return list(dict.fromkeys(end for end in (self._end_of_turn, self.tokenizer.eos_token_id) if end is not None))

    def _messages(self, chat: Chat) -> list[Message]:
        """With the task's prefix and system message. A special token's name is escaped, so that it stays text."""
        task, names = self.spec.tasks[self.task], self._special_names
        lacks_system = task.system is not None and chat.messages[0]["role"] != "system"
        messages: list[Message] = [
            dict(own) for own in [{"role": "system", "content": task.system}] * lacks_system + chat.messages
        ]
        for first in [message for message in messages if message["role"] == "user"][:1]:
            first["content"] = task.prefix + first["content"]
        for message in (own for own in messages if "tool_calls" in own and self._takes_json_text):
            as_text = functools.partial(json.dumps, ensure_ascii=False)
            message["tool_calls"] = [with_arguments(call, as_text) for call in message["tool_calls"]]
        escaped = functools.partial(names.sub, lambda name: f"{_ESCAPE}{self._special.index(name[0])}{_ESCAPE}")
        return tree_map_only(str, escaped, messages)

    def _tokens(self, text: str) -> list[tuple[int, Span]]:
        """Each with its place in the text."""
        found, start = list[tuple[int, Span]](), 0
        for index, part in enumerate(_ESCAPED.split(text)):
            if index % 2:
                end, name = start + len(part) + 2, self._special[int(part)]
                [row], _ = self._tokenised(4 * len(name) + 1, [name], add_special_tokens=False)
                found += [(token, (start, end)) for token in row["input_ids"]]
            else:
                end, own = (
                    start + len(part),
                    self.tokenizer(part, add_special_tokens=False, return_offsets_mapping=True, verbose=False),
                )
                found += [
                    (t, (start + a, start + b)) for t, (a, b) in zip(own.input_ids, own.offset_mapping, strict=True)
                ]
            start = end
        return found

    def _up_to_calls(self, chat: Chat, messages: list[Message], index: int) -> str:
        """The conversation, to the end of a turn that calls tools."""
        plain = {name: value for name, value in messages[index].items() if name != "tool_calls"}
        if (text := self._render(chat, messages[: index + 1])) == self._render(chat, [*messages[:index], plain]):
            raise ValueError("the model's chat template leaves out tool calls; use a model that was made for them")
        return text.rstrip()

    def _turn(self, chat: Chat, messages: list[Message], index: int, whole: str) -> Span:
        """From where the model would begin to write that answer, to the end of what closes it."""
        prompt = self._render(chat, messages[:index], prompt=True) if index else ""
        if "tool_calls" in messages[index] and whole.startswith(own := self._up_to_calls(chat, messages, index)):
            return _common(prompt, own), len(own)  # a tool's answer needs the call before it, so no mark can stand in
        marked = [*messages[:index], {"role": ASSISTANT, "content": _MARK}, *messages[index + 1 :]]
        before, found, after = self._render(chat, marked).partition(_MARK)
        if not found:
            raise ValueError("the model's chat template leaves out an answer of the assistant")
        start = _common(before, whole)
        end = len(whole) - _common(after[::-1], whole[: start - 1 if start else None : -1])
        return len(prompt) if index and whole.startswith(prompt) else start, end + _common(self._closing, whole[end:])

    def _row(self, chat: Chat) -> Features | None:
        messages, room = self._messages(chat), self.spec.max_length
        whole = self._render(chat, messages)
        kept, spans = beginning(self.tokenizer, whole, room), list[Span]()
        for index in Chat(messages).answers:
            if not (spans and spans[-1][1] > len(kept)):
                spans.append(self._turn(chat, messages, index, whole))
                words = messages[index]["content"].split(maxsplit=_CHECKED_WORDS)[:_CHECKED_WORDS]
                self.shortened += not all(word in whole for word in words)
        tokens = self._tokens(kept)
        ids = [token for token, _ in tokens]
        labels = [
            t if any(a < end and max(b, a + 1) > start for start, end in spans) else IGNORED for t, (a, b) in tokens
        ]
        while labels and labels[-1] == IGNORED and kept is whole:  # what follows the last answer changes no loss
            ids.pop(), labels.pop()
        if self._end_of_turn is None and labels:  # nothing else would teach the model to stop
            ids, labels = ([*own, self.tokenizer.eos_token_id] for own in (ids, labels))
        if all(label == IGNORED for label in labels[1:room]):
            self.unanswered += 1
            return None
        self.cut += len(ids) > room
        return {"input_ids": ids[:room], "labels": labels[:room]}

    def labelled(self, examples: Sequence[Example]) -> list[Features]:
        return [row for one in examples if (row := self._row(one.text)) is not None]

    def reference(self, example: Example) -> str:
        """Tool calls are as the template writes them."""
        if "tool_calls" not in (chat := example.text.answered()).messages[-1]:
            return example.label
        whole = self._render(chat, messages := self._messages(chat))
        start, end = self._turn(chat, messages, len(messages) - 1, whole)
        ids = (token for token, _ in self._tokens(whole[start:end]))
        return self.tokenizer.decode([token for token in ids if token not in self.ends], skip_special_tokens=True)

    def _prompts(self, examples: Sequence[Example]) -> tuple[list[Features], list[bool]]:
        """A prompt that is too long loses its beginning, since its end asks for the answer."""
        chats, room = (one.text.unanswered() for one in examples), self._prompt_room
        texts = (self._render(chat, self._messages(chat), prompt=True)[-64 * room :] for chat in chats)
        found = [[token for token, _ in self._tokens(text)][-room - 1 :] for text in texts]
        return [{"input_ids": ids[-room:]} for ids in found], [len(ids) > room for ids in found]
