"""A block matrix times a dense array. The blocks are read where they lie."""
