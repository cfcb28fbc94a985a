"""Packs reasoning into an opaque field that clients send back, since the server stores nothing."""

import base64

from mbuild_runtime.errors import InputError

_PREFIX = "mbuild:"


def pack(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack(path: str, packed: str) -> str:
    """Returns no text for a value that another provider wrote, which only they can read."""
    if not packed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise InputError(f"{path} is damaged: send it back as it was received") from None
