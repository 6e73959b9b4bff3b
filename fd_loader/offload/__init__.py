"""Serving a model whose experts do not all fit in memory."""
