"""An LM head and its loss, without the logits."""
