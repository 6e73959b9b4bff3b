"""Control characters in a checkpoint's names are spelt out in errors and logs."""

import logging
import pickle
import re
from pathlib import Path

import pytest
from checkpoints import LLAMA, arrays, model, write, write_file

import fd_loader as fd

NAME, SPELT = "模\x1b[2J\r\n\x9b\u202e", r"模\x1b[2J\r\n\x9b\u202e"


def test_in_errors(tmp_path):
    write(tmp_path, model(LLAMA) | arrays({NAME: (2, 2)}), LLAMA)
    for call in (lambda: fd.plan(tmp_path, fd.Placement(tp_size=2)), lambda: fd.plan(tmp_path / NAME)):
        with pytest.raises(fd.LoaderError) as caught:
            call()
        assert SPELT in str(caught.value) and str(caught.value).isprintable()
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_in_a_warning(tmp_path, caplog):
    write_file(write(tmp_path, arrays({"w": (2,)})) / f"{NAME}.pdparams", {})
    fd.open_checkpoint(tmp_path)
    assert SPELT in caplog.text


def test_in_the_log_of_every_module(caplog):
    package = Path(fd.__file__).parent
    for path in (path for path in package.rglob("*.py") if re.search(r"\blog\.\w+\(", path.read_text())):
        if (module := ".".join(path.relative_to(package.parent).with_suffix("").parts)).endswith("__init__"):
            continue  # the command's own, which only sets up a handler
        assert re.search(r"^log = logger\(__name__\)$", path.read_text(), re.MULTILINE), module
        logger = fd.errors.logger(module)
        assert logger.filter(record := logging.makeLogRecord({"msg": "100%% of %s", "args": (NAME,)}))
        assert record.getMessage() == f"100% of {SPELT}", module
