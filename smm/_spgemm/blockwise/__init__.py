"""The product in which each block of the result has one owner."""
