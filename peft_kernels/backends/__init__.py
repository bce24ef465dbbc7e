"""Choosing a backend, loading the extension, tile tables and counter-based random numbers."""
