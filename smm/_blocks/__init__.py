"""Block-sparse matrices with variable block sizes."""
