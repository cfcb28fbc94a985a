"""Small helpers that every layer of the runtime may use."""
