"""Attention over a learned prefix and real keys, with nothing concatenated."""
