"""What to build, as flags or a recipe give it."""
