"""Guesses at a request's next tokens, which the ordinary step then verifies."""
