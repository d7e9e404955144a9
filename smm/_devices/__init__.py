"""Devices know memory, programs and queues, and no operation."""
