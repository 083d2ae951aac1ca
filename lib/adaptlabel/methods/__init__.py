"""Adaptation methods and their registry."""
