"""Lets web pages of the allowed origins call the server."""

import re
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from mbuild_runtime.errors import InputError
from mbuild_runtime.server.request_log import ID_HEADERS

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_origin(text: str) -> str:
    """Returns the origin as a browser spells it, since the two are compared as strings."""
    if text == "*":
        return text
    if not (found := _ORIGIN.fullmatch(text.strip().lower())):
        raise InputError(
            f"--allowed-origin {text!r} is not an origin: give a scheme and an ASCII host with no "
            "path, such as https://app.example.com or http://localhost:3000, or * for any"
        )
    scheme, host, port = found.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


def allow_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],  # each SDK sends headers of its own
        expose_headers=[*ID_HEADERS, "retry-after"],
    )
