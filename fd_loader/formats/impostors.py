"""What a failed download leaves in place of a file."""

from __future__ import annotations


def impostor(start: bytes) -> str | None:
    """What is wrong with a file that did not parse, if its first bytes tell."""
    if not start:
        return "is empty; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "is an HTML or XML page, probably a server's error message; download it again"
    if not start.strip(b"\0"):
        return "starts with zeros, as an unfinished download does; download it again"
    return None
