"""Conversations through the model's chat template, with the loss on the assistant's turns.

A turn is found by rendering the conversation again with a mark in its place, so a template needs no `generation` tags,
and may rewrite earlier turns.
"""

import functools
import os
import re
from collections.abc import Sequence

import jinja2

from peft_kernels.ops.linear_cross_entropy.call import IGNORED
from peft_kernels.training.batching import Features
from peft_kernels.training.codecs.texts import Continuations
from peft_kernels.training.codecs.tokenising import beginning
from peft_kernels.training.conversations import ASSISTANT, Chat, Message
from peft_kernels.training.examples import Example

_MARK, _ESCAPE = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode keeps for a program's own use
_ESCAPED = re.compile(f"{_ESCAPE}(\\d+){_ESCAPE}")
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
            raise ValueError(f"the model's chat template refuses a conversation of {roles}: {error}") from error

    @functools.cached_property
    def _special(self) -> list[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return sorted({*added, *self.tokenizer.all_special_tokens, _MARK, _ESCAPE}, key=lambda name: (-len(name), name))

    @functools.cached_property
    def _closing(self) -> str:
        """What the template puts after an answer."""
        messages = [{"role": "user", "content": "Hello"}, {"role": ASSISTANT, "content": _MARK}]
        return self._render(Chat(messages), messages).rpartition(_MARK)[2].rstrip()

    @functools.cached_property
    def _end_of_turn(self) -> int | None:
        ids = self.tokenizer(self._closing, add_special_tokens=False)["input_ids"]
        return next((token for token in ids if token in self.tokenizer.added_tokens_decoder), None)

    @property
    def ends(self) -> list[int]:
        return list(dict.fromkeys(end for end in (self._end_of_turn, self.tokenizer.eos_token_id) if end is not None))

    def _messages(self, chat: Chat) -> list[Message]:
        """With the task's prefix and system message. A special token's name is escaped, so that it stays text."""
        task, names = self.spec.tasks[self.task], re.compile("|".join(map(re.escape, self._special)))
        lacks_system = task.system is not None and chat.messages[0]["role"] != "system"
        messages = [dict(own) for own in [{"role": "system", "content": task.system}] * lacks_system + chat.messages]
        for first in [message for message in messages if message["role"] == "user"][:1]:
            first["content"] = task.prefix + first["content"]
        for message in messages:
            message["content"] = names.sub(
                lambda name: f"{_ESCAPE}{self._special.index(name[0])}{_ESCAPE}", message["content"]
            )
        return messages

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

    def _turn(self, chat: Chat, messages: list[Message], index: int, whole: str) -> Span:
        """From where the model would begin to write that answer, to the end of what closes it."""
        marked = [*messages[:index], {"role": ASSISTANT, "content": _MARK}, *messages[index + 1 :]]
        before, found, after = self._render(chat, marked).partition(_MARK)
        if not found:
            raise ValueError("the model's chat template leaves out an answer of the assistant")
        start = _common(before, whole)
        end = len(whole) - _common(after[::-1], whole[: start - 1 if start else None : -1])
        if index and whole.startswith(prompt := self._render(chat, messages[:index], prompt=True)):
            start = len(prompt)
        return start, end + _common(self._closing, whole[end:])

    def _row(self, chat: Chat) -> Features | None:
        messages, room = self._messages(chat), self.spec.max_length
        whole = self._render(chat, messages)
        kept, spans = beginning(self.tokenizer, whole, room), list[Span]()
        for index, message in enumerate(messages):
            if message["role"] == ASSISTANT and message.get("weight", 1) and not (spans and spans[-1][1] > len(kept)):
                spans.append(self._turn(chat, messages, index, whole))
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

    def _prompts(self, examples: Sequence[Example]) -> tuple[list[Features], list[bool]]:
        """A prompt that is too long loses its beginning, since its end asks for the answer."""
        chats, room = (one.text.unanswered() for one in examples), self._prompt_room
        texts = (self._render(chat, self._messages(chat), prompt=True)[-64 * room :] for chat in chats)
        found = [[token for token, _ in self._tokens(text)][-room - 1 :] for text in texts]
        return [{"input_ids": ids[-room:]} for ids in found], [len(ids) > room for ids in found]
