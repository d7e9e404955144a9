"""Kernel families: their parameters, the numbers derived from them, and their source."""
