"""Checking each op against float64: the cases, and the one tolerance rule."""
