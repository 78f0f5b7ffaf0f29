"""The model specification, and construction of its `pm.Model`."""
