"""Table validation, column types and row aggregation."""
