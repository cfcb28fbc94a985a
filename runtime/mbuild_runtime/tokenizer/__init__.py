"""Tokenizers and chat templates, which turn text and messages into token ids."""
