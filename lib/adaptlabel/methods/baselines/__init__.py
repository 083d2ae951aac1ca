"""Baselines for comparison."""
