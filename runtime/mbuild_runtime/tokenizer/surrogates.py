"""Makes text safe for a tokenizer. JSON in a call or a result can spell half of a character."""


def without_lone_surrogates(text: str) -> str:
    """Replaces each with U+FFFD, as tiktoken does. The other libraries would raise an error."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
