"""The dialect of each route that takes a JSON body."""

from collections.abc import Mapping

from mbuild_runtime.server.dialect import Dialect
from mbuild_runtime.server.fim_dialect import FIM_COMPLETIONS
from mbuild_runtime.server.messages.dialect import COUNT_TOKENS, MESSAGES
from mbuild_runtime.server.openai_dialect import CHAT_COMPLETIONS, TEXT_COMPLETIONS
from mbuild_runtime.server.responses.dialect import INPUT_TOKENS, RESPONSES
from mbuild_runtime.server.tokenizer_dialect import DETOKENIZE, TOKENIZE

DIALECTS: Mapping[str, Dialect] = {
    "/v1/chat/completions": CHAT_COMPLETIONS,
    "/v1/completions": TEXT_COMPLETIONS,
    "/v1/responses": RESPONSES,
    "/v1/responses/input_tokens": INPUT_TOKENS,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": COUNT_TOKENS,
    "/v1/fim/completions": FIM_COMPLETIONS,
    "/tokenize": TOKENIZE,
    "/detokenize": DETOKENIZE,
}
"""Every other route reports its errors in OpenAI's dialect."""
