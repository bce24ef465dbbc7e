"""A low-rank update with another adapter for each row of the batch."""
