"""What a model is made of, and the parity probe that verifies it."""
