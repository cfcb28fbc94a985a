"""The settings that come from flags or from a recipe."""
