"""ODES as published."""
