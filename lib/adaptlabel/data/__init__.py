"""Scans, annotations, query patches and label names."""
