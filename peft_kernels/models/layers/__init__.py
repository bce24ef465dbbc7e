"""The fused layers, for `fuse` and `adapt` alike."""
