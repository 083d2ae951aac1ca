"""Whole tasks, which return data and never print."""
