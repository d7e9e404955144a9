"""Functions of Hermitian matrices, on the operations that both kinds of matrix have."""
