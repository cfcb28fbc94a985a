"""Speculative decoding: a proposer drafts tokens, and the next step verifies them."""
