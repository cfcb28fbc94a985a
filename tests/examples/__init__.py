"""The example op and weight format that docs/extending.md describes. Only the tests use them."""
