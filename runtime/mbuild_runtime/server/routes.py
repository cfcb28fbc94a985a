"""The dialect of each route that takes a JSON body."""

from collections.abc import Mapping

from mbuild_runtime.server.dialect import Dialect
from mbuild_runtime.server.openai_dialect import CHAT_COMPLETIONS, TEXT_COMPLETIONS

DIALECTS: Mapping[str, Dialect] = {
    "/v1/chat/completions": CHAT_COMPLETIONS,
    "/v1/completions": TEXT_COMPLETIONS,
}
"""The routes that generate text. Every other route reports its errors in OpenAI's dialect."""
