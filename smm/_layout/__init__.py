"""Moving elements without arithmetic: packing a matrix, and transposing blocks in place."""
