"""Changing a model and undoing it, and the state of a forward pass."""
