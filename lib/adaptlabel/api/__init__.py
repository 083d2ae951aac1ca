"""The public functions. They accept the types that callers have, validate them, and call the packages below."""
