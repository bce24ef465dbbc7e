"""Linear layers with a LoRA update, alone or sharing their input."""
