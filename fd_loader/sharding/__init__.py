"""Ranks, their experts, and how a weight is cut among them."""
