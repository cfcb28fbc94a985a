"""The torch modules that are traced."""
