"""A linear layer whose weight each sequence gates, block by block."""
