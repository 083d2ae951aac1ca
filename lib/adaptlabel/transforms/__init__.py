"""Preprocessing with its inverse, and augmentation."""
