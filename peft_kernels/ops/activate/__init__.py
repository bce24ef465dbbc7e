"""An activation with its gate and its dropout, in one pass."""
