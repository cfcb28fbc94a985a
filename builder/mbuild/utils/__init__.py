"""Small helpers that every layer of the builder may use."""
