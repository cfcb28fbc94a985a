"""Downloads a request's images, but only from the hosts that the operator has allowed."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import httpx

from mbuild_runtime.errors import InputError
from mbuild_runtime.images.sources import MAX_IMAGE_BYTES, TOO_LARGE
from mbuild_runtime.server.memory_budget import Claim
from mbuild_runtime.utils.cancellation import raise_if_cancelled

SECONDS, MAX_REDIRECTS = 10, 5
_PORTS = {"http": 80, "https": 443}
_CANCEL_POLL_SECONDS = 0.1
_claim: ContextVar[Claim | None] = ContextVar("claim", default=None)


@contextmanager
def downloads_charged_to(claim: Claim) -> Iterator[None]:
    """Makes the downloads in this block count against a request's memory."""
    token = _claim.set(claim)
    try:
        yield
    finally:
        _claim.reset(token)


class Fetcher:
    """A blocking downloader. Each host is HOST:PORT, or HOST alone to allow any port."""

    def __init__(self, hosts: Iterable[str]) -> None:
        self._hosts = {_host_and_port(host) for host in hosts}
        self._tls = httpx.create_ssl_context()

    def __call__(self, url: str) -> bytes:
        try:
            return asyncio.run(self._fetch_until_cancelled(url))
        except TimeoutError:
            raise InputError(f"took more than {SECONDS} s to fetch") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise InputError(f"cannot be fetched: {error}") from None

    async def _fetch_until_cancelled(self, url: str) -> bytes:
        download = asyncio.create_task(asyncio.wait_for(self._fetch(url), SECONDS))
        while not download.done():
            raise_if_cancelled()
            await asyncio.wait([download], timeout=_CANCEL_POLL_SECONDS)
        return download.result()

    async def _fetch(self, address: str) -> bytes:
        url = self._allowed(httpx.URL(address))
        # A small compressed response could expand to a huge one.
        headers = {"Accept-Encoding": "identity"}
        async with httpx.AsyncClient(verify=self._tls, timeout=None, headers=headers) as client:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", url) as response:
                    if response.next_request is None:
                        return await _read_body(response)
                    url = self._allowed(response.next_request.url)
        raise InputError(f"was redirected more than {MAX_REDIRECTS} times")

    def _allowed(self, url: httpx.URL) -> httpx.URL:
        port = _PORTS.get(url.scheme) if url.port is None else url.port
        listed = {(url.host, None), (url.host, port)} & self._hosts
        if not listed or url.scheme not in _PORTS or not 0 < (port or 0) < 2**16:
            raise InputError(
                f"is at {url.netloc.decode()!r}, which --allow-image-host does not name"
            )
        return url


async def _read_body(response: httpx.Response) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise InputError(f"cannot be fetched: its host answered {response.status_code}")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_IMAGE_BYTES:
            raise InputError(TOO_LARGE)
        if claim := _claim.get():
            claim.add(len(chunk))
    return bytes(body)


def _host_and_port(text: str) -> tuple[str, int | None]:
    try:
        url = httpx.URL(f"//{text}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or set(text) & set("/*@?#, "):
        raise InputError(f"--allow-image-host takes HOST or HOST:PORT, not {text!r}")
    return url.host, url.port
