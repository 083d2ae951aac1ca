"""Source models: their formats, and running their networks."""
