"""A frozen transformer layer with its adapters, as two blocks around its attention. Each is one autograd node."""
