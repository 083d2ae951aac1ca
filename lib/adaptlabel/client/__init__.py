"""The HTTP client and the demo."""
