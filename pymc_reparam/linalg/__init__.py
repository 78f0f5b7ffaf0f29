"""Structured matrix factorizations."""
