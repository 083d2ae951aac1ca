"""Datasets, patch sampling and optimizer loops."""
