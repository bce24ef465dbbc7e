"""Finding out what a model is made of, by running a stub copy of it on a tiny input."""
