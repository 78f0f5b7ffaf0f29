"""Convergence checks, geometry diagnosis and mixing comparisons."""
