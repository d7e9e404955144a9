"""Errors, limits, checks, files, threads and arrays: what every other part builds on."""
