"""From a template to a binary: targets, rendering, compilers and their cache."""
