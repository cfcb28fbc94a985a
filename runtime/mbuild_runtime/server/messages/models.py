"""Describes the served model for /v1/models, as Anthropic's SDK reads it."""

from datetime import UTC, datetime

from mbuild_runtime.server.dialect import Json


def model_info(name: str, created: int, context: int) -> Json:
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context - 1,
        "max_tokens": context - 1,
    }


def model_page(info: Json) -> Json:
    return {"data": [info], "has_more": False, "first_id": info["id"], "last_id": info["id"]}
