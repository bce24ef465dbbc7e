"""Dropout, the residual and a norm, in one pass."""
