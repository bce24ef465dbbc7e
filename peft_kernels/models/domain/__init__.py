"""NoisyTune and new words, applied to a model."""
