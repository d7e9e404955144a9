"""Block matrices over MPI: who holds which rows, and how blocks travel."""
