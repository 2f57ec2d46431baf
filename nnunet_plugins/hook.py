"""Lets nnU-Net find our classes by name."""
