"""A bottleneck, with its biases, activation, dropout, scale and residual, as one op."""
