"""Showing a long run: a bar on a terminal, and a line now and then in a log."""

import collections
import time
from typing import Any

from rich import progress
from rich.console import Console

_EVERY = 15  # seconds between lines in a log
_RECENT = 20  # steps that the loss and the speed are averaged over


class Display:
    def __init__(self) -> None:
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        columns = progress.BarColumn(), progress.TextColumn("{task.description}"), progress.TimeRemainingColumn()
        self.bar = progress.Progress(*columns, console=self.console, transient=True)
        self.task, self.shown = self.bar.add_task(""), 0.0
        self.recent: collections.deque[tuple[float, float, int]] = collections.deque(maxlen=_RECENT)
        self.last = time.perf_counter()

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: Any) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def say(self, message: str) -> None:
        self.console.print(message)
        self.last = time.perf_counter()

    def show(self, text: str, done: int, total: int | None) -> None:
        if self.console.is_terminal and done != total:
            self.bar.update(self.task, description=text, completed=done, total=total)
            self.bar.start()
        elif done == total or time.monotonic() - self.shown > _EVERY:
            self.__exit__()
            self.console.print(text)
            self.shown = time.monotonic()

    def step(self, done: int, steps: int, loss: float, tokens: int) -> None:
        before, self.last = self.last, time.perf_counter()
        self.recent.append((self.last - before, loss, tokens))
        seconds, losses, count = map(sum, zip(*self.recent, strict=True))
        text = f"step {done:,}/{steps:,}, loss {losses / len(self.recent):.3f}, {count / seconds:,.0f} tokens/s"
        self.show(text, done, steps)
