"""Block-sparse tensors, and their contractions."""
