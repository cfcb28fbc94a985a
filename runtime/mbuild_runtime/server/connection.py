"""Adds the limits that uvicorn lacks to each connection: on its headers, and on a stalled peer."""

import asyncio
import socket
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.request_log import RequestRecord

CLIENT_TIMEOUT_SECONDS = 60
KEEP_ALIVE_SECONDS = 120  # longer than a load balancer's, which then never reuses a closed socket
MAX_HEADER_BYTES = 2**16
MAX_PIPELINED_REQUESTS = 64
_MAX_UNSENT_BYTES = 2**17
_FEED_BYTES = 2**12


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes: int | None = 0
        """The size of the headers that are arriving, or None during a body."""
        self._bytes_since_body = self._unsent_bytes = 0
        self._idle_seconds = self._stalled_seconds = 0
        self._unanswered: list[RequestResponseCycle] = []
        # The kernel would otherwise queue megabytes, and a slow reader would look stalled.
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES
            )

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and self._header_bytes is not None and not self.transport.is_closing():
            if self._header_bytes >= MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are larger than {MAX_HEADER_BYTES:,} bytes.")
                return
            size = min(_FEED_BYTES, MAX_HEADER_BYTES - self._header_bytes)
            piece, data = data[:size], data[size:]
            self._header_bytes += len(piece)
            super().data_received(piece)
        if data and not self.transport.is_closing():
            self._bytes_since_body += len(data)
            super().data_received(data)
            if self._bytes_since_body > MAX_HEADER_BYTES:  # a chunked body's trailers
                self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes, self._idle_seconds = None, 0
        self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
        if len(self._unanswered) == MAX_PIPELINED_REQUESTS:
            raise ValueError("too many pipelined requests")  # uvicorn answers with status 400
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._bytes_since_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = self._bytes_since_body = 0
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        """Refuses a request that is not valid HTTP. It gets an id and a log line like any other."""
        record = RequestRecord(self.headers or ())
        record.fail(ApiError(400, msg, code="invalid_http"))
        shared = self.server_state.default_headers  # the only headers that uvicorn lets us choose
        self.server_state.default_headers = shared + record.id_headers
        try:
            super().send_400_response(msg)
        finally:
            self.server_state.default_headers = shared
        record.log()

    def resume_writing(self) -> None:
        self._stalled_seconds = 0
        super().resume_writing()

    def count_second(self) -> None:
        """Drops the connection once its client has stalled. The server calls it every second."""
        before, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        is_stalled = 0 < before <= self._unsent_bytes
        self._stalled_seconds = self._stalled_seconds + 1 if is_stalled else 0
        is_idle = not self._unsent_bytes and (self.cycle is None or self.cycle.response_complete)
        self._idle_seconds = self._idle_seconds + 1 if is_idle else 0
        if (
            self._stalled_seconds >= CLIENT_TIMEOUT_SECONDS
            or self._idle_seconds > KEEP_ALIVE_SECONDS
        ):
            self.transport.abort()
