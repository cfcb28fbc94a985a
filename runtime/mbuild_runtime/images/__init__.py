"""Image inputs: loading, patching, placing in the prompt, and caching their embeddings.

A cell is a square of patches that the encoder merges into one embedding, and so into one token.
"""
