"""Builds llguidance's token trie from the engine's tokenizer."""

from llguidance import LLTokenizer, TokenizerWrapper

from mbuild_runtime.tokenizer.interface import Tokenizer


def token_trie(tokenizer: Tokenizer, size: int, end_tokens: list[int]) -> LLTokenizer:
    vocabulary = _Vocabulary(tokenizer, size, end_tokens)
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=end_tokens)


class _Vocabulary:
    """Presents a Tokenizer as llguidance's TokenizerWrapper expects it.

    llguidance's own loaders would read the tokenizer's files again. This way, a mask is computed
    from exactly the bytes that the detokenizer gives each token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_tokens[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = [
            token for token, text in enumerate(self.tokens) if not text or token in end_tokens
        ]
        for token in self.special_token_ids:
            self.tokens[token] = b"<%d>" % token

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_literal(text.decode())
