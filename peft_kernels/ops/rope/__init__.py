"""Rotary position embedding of q and k, with their norms."""
