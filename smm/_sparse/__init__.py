"""Block-sparse storage, and all that is done with it but products."""
