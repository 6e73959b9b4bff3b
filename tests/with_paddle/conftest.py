"""The tests that need Paddle. `make test` runs them in an environment of their own, which has no torch."""

import sys

import pytest

pytest.importorskip("paddle", reason=f"Paddle is not installed for Python {sys.version.split()[0]}")
