"""Between text and tokens: prompts, messages, and the reply as it is generated."""
