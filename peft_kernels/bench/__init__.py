"""Timing each op beside its peers and its physical limit."""
