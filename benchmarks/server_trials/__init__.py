"""Trials of a real server. `benchmarks/reliability.py` runs them in full, and the tests run them briefly."""
