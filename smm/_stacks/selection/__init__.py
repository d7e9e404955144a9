"""Tuning tables, and the choice of a kernel for a problem."""
