"""The `fd-loader` command."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

import fd_loader
from fd_loader.cli import cache, convert, inspect, load, shard
from fd_loader.errors import LoaderError, printable_message
from fd_loader.storage.routes import reading


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is the command's own, and not a caller's
        atexit.register(gc.freeze)  # the collection at exit would take a tenth of a short command's time
    parser = argparse.ArgumentParser(prog="fd-loader", description=fd_loader.__doc__)
    parser.add_argument("--version", action="version", version=fd_loader.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (inspect, load, shard, convert, cache):
        command.register(commands)
    options = parser.parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may have no letters for a path or a name
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("fd_loader"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("fd-loader: %(message)s"))
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with reading(options.io):
            status = options.run(options) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (LoaderError, MemoryError, OSError) as error:
        print("fd-loader: error:", printable_message(str(error) or "out of memory"), file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
    return status
