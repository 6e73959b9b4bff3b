"""Keeping the control characters in a checkpoint's names out of logs."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Iterable

from fd_loader.errors import printable_message


def escape_logs(package: str, folders: Iterable[str]) -> None:
    """Escape every record of a package's modules, imported yet or not.

    A filter does not see the records of its logger's children, and the handlers are the host's, so each gets one.
    """
    logging.getLogger(package).addFilter(_escape)
    for folder in folders:
        for module in pkgutil.iter_modules([folder]):
            escape_logs(f"{package}.{module.name}", [f"{folder}/{module.name}"] if module.ispkg else [])


def _escape(record: logging.LogRecord) -> bool:
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = printable_message(message), ()
    return True
