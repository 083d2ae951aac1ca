"""Simulated experts, metrics and reports."""
