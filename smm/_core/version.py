"""The version of smm."""

__version__ = "0.1.0"
