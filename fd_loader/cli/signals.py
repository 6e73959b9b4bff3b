"""Cleaning up when a signal ends a command."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let `kill` and a closed terminal unwind the stack as Ctrl-C does, so that half-written files are removed."""
    with ExitStack() as handlers:
        for number in (signal.SIGTERM, signal.SIGHUP):
            # A signal that is ignored, as under `nohup`, stays so.
            if signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
                signal.signal(number, lambda received, frame: sys.exit(128 + received))
                handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield
