"""Runs the SDKs' recipes in docs/serving.md as they are written, against a real model."""

import re
from pathlib import Path

import pytest

from support.servers import serving

pytestmark = pytest.mark.clients

MANUAL = Path(__file__).parents[2] / "docs" / "serving.md"


@pytest.fixture(scope="module")
def server(smollm):
    with serving(smollm) as started:
        yield started


@pytest.mark.parametrize(
    "heading", ["OpenAI's SDK", "Anthropic's SDK", "Mistral's SDK", "Several tenants"]
)
def test_a_recipe_prints_its_replies(server, heading):
    code = re.search(rf"(?s)### {heading}\n.*?```python\n(.*?)```", MANUAL.read_text())[1]
    replies = []
    exec(code.replace("http://127.0.0.1:8000", server.url), {"print": replies.append})
    assert len(replies) == code.count("print(") > 0
    assert all(isinstance(reply, str) and reply.strip() for reply in replies)
