"""Lazy tensors and their element types."""
