"""Products over stacks of entries: their kernels, the choice among those, and plans."""
