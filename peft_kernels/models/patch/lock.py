"""The lock between a model's calls, which share it, and changes to the model."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
_POLL = 1e-3  # seconds. Unlike a condition, polling lets a release be one step, which Ctrl-C cannot cut in two


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[list[object]]:
    pressed, handler = list[object](), signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield pressed
        return
    signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


class ReadWriteLock:
    """A change waits for other threads' calls to end, and new calls wait for the change.

    A thread that holds it may take it again in either way, as a callback of `generate` that switches adapters does.
    """

    def __init__(self) -> None:
        self.mutex, self.readers, self.writers = threading.RLock(), set[int](), list[int]()

    def __reduce__(self) -> tuple[object, ...]:
        return ReadWriteLock, ()

    def read(self, function: Callable[[], T]) -> T:
        if (me := threading.get_ident()) in self.readers or me in self.writers:
            return function()
        try:
            self.readers.add(me)
            while self.writers:
                self.readers.discard(me)
                time.sleep(_POLL)
                self.readers.add(me)
            return function()
        finally:
            self.readers.discard(me)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Ctrl-C ends the wait, but takes effect only after a change that has begun."""
        with _deferring_ctrl_c() as pressed:
            self.writers.append(me := threading.get_ident())
            try:
                while not pressed:
                    with self.mutex:
                        if self.readers <= set(self.writers if me in self.readers else ()):  # those in a call go first
                            yield
                            return
                    time.sleep(_POLL)
                pressed.clear()
                raise KeyboardInterrupt
            finally:
                self.writers.remove(me)
