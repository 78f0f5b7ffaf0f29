"""Formula parsing, variable encoding and design matrices."""
