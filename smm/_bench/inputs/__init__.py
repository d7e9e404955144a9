"""The triplets, cases and speeds that people type or save."""
