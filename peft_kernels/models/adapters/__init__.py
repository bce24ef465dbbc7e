"""A model's named adapters, and batches that mix them."""
