"""Searching for the fastest kernel of each problem."""
