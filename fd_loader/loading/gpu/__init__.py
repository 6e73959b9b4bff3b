"""Uploading to an NVIDIA GPU, whichever framework owns the destinations."""
