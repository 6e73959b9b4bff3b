"""Lazy tensors, and the executor that fills arrays from them."""
