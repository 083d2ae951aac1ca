"""Errors, configuration, formatting, progress, file system and process helpers."""
