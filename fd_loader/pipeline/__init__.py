"""Filling arrays from lazy tensors: pieces, threads and the byte budget."""
