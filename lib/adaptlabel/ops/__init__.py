"""Tensor and array operations."""
