"""Products of block-sparse matrices. `product.py` is the one way in."""
