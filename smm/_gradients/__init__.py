"""The products that differentiate a plan. Nothing here knows PyTorch."""
