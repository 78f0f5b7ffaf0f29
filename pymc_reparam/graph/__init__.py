"""Batched evaluation and analysis of PyTensor graphs."""
