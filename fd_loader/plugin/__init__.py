"""The FastDeploy plugin. FastDeploy calls `register` in every process that builds a model config."""

from __future__ import annotations


def register() -> None:
    """Take over weight loading. This module imports nothing of FastDeploy's, or importing it would fire the hook."""
    from fd_loader.plugin.hooks import install

    install()
