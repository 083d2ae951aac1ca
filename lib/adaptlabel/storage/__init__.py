"""The state directory. All SQL is in this package."""
