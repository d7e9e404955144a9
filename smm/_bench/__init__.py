"""Workloads, checks, timing and reports."""
