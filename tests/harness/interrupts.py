"""Stopping a call where a signal can: Python handles one as a function begins."""

import collections
import inspect
import signal
import sys
import threading
from pathlib import Path

import peft_kernels as pk

_PACKAGE = str(Path(pk.__file__).parent)


def _watched(visit, function, *args):
    """`visit` gets each place: a function that is ours or that ours calls, and how often it has begun there."""
    counts = collections.Counter()

    def profile(frame, event, _):
        if event != "call" or frame.f_code.co_flags & inspect.CO_GENERATOR:  # closing a generator swallows the signal
            return
        caller = frame.f_back
        if frame.f_code.co_filename.startswith(_PACKAGE) or (caller and caller.f_code.co_filename.startswith(_PACKAGE)):
            name = f"{frame.f_code.co_qualname} in {caller and caller.f_code.co_qualname}"
            counts[name] += 1
            visit((name, counts[name]))

    sys.setprofile(profile)
    try:
        function(*args)
    finally:
        sys.setprofile(None)


def places(function, *args):
    """The first and the last call of each function from each caller, in their order."""
    _watched((found := []).append, function, *args)
    last = dict(found)
    return [(name, count) for name, count in found if count in (1, last[name])]


def at_place(place, action, function, *args):
    _watched(lambda reached: reached == place and action(), function, *args)


def _press():
    if threading.current_thread() is not threading.main_thread():  # no signal reaches it
        raise KeyboardInterrupt
    signal.raise_signal(signal.SIGINT)


def ctrl_c(place, function, *args):
    """Returns the exception, or None if the call never came to that place."""
    try:
        at_place(place, _press, function, *args)
    except KeyboardInterrupt as error:
        return error
    return None
