"""OTLP over gRPC.

`Export` is unary, but is served as a client stream, which is the same on the wire. That way a message
is read only after its token is checked and there is room for it.

gRPC drops a connection of another protocol without a word. So it listens on an inner port, and the public
one is a pipe to that, which sees each connection's first bytes. TLS and the token are still gRPC's to check.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, cast

import grpc

from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.receiver.exports import (
    BUSY,
    READ_SECONDS,
    WAIT_SECONDS,
    Exports,
    Refusal,
    RefusedError,
    reply_to,
    retry_info,
)
from otel_eval_forwarder.receiver.ports import GRACE_SECONDS, bind, unusable
from otel_eval_forwarder.receiver.protocols import mismatch_of
from otel_eval_forwarder.settings import Settings

Context = grpc.aio.ServicerContext[Any, Any]

# A message's size is unknown until it is read, so these bound the memory of reading.
_QUICK_READS, _SLOW_READS = 2, 1
_SLOW_SECONDS = 0.5
_UNASKED_BYTES = 2**17  # For each call that waits.
_INNER_HOST = "127.0.0.1"
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class _Readers:
    """A read that takes long gives up its place, so that stalled calls hold up no others.

    One that finds too many slow ones before it is told to retry.
    """

    def __init__(self, exports: Exports) -> None:
        self._exports = exports
        self._places = asyncio.Semaphore(_QUICK_READS)
        self._slow: list[asyncio.Timeout] = []

    async def read(self, context: Context) -> bytes:
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await self._places.acquire()
                try:
                    await self._exports.wait_for_room(self._exports.limit)
                except BaseException:
                    self._places.release()
                    raise
        except TimeoutError:
            raise RefusedError(Refusal.RETRY, BUSY) from None
        async with asyncio.timeout(READ_SECONDS) as limit:
            timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._step_aside, limit)
            try:
                body = await context.read()
            finally:
                timer.cancel()
                if limit in self._slow:
                    self._slow.remove(limit)
                else:
                    self._places.release()
        if not isinstance(body, bytes):  # gRPC has ended the call with a status of its own.
            raise RefusedError(Refusal.TOO_LARGE, "No message was read: it was too large, or cancelled.")
        return body

    def _step_aside(self, limit: asyncio.Timeout) -> None:
        self._places.release()
        self._slow.append(limit)
        if len(self._slow) > _SLOW_READS and not limit.expired():
            limit.reschedule(0)


@asynccontextmanager
async def serve_grpc(settings: Settings, exports: Exports) -> AsyncIterator[None]:
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", exports.limit),
            # Otherwise gRPC widens its windows and takes in whole messages before they are asked for.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", _UNASKED_BYTES),
            ("grpc.per_message_decompression", 0),  # It would unpack several at once, and with no limit.
            ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
            ("grpc.keepalive_permit_without_calls", 1),
        ]
    )
    readers = _Readers(exports)
    for signal in Signal:
        method: Any = grpc.stream_unary_rpc_method_handler(partial(_export, exports, readers, signal))
        handler = grpc.method_handlers_generic_handler(signal.grpc_service, {"Export": method})
        server.add_generic_rpc_handlers([handler])
    with bind(settings.grpc_address, "GRPC_ADDRESS") as public:
        port = _add_inner_port(server, settings)
        await server.start()
        front = await asyncio.get_running_loop().create_server(
            partial(_Front, exports, port, tls=bool(settings.tls_cert_file)), sock=public, backlog=1024
        )
        try:
            yield
        finally:
            front.close()
            await server.stop(GRACE_SECONDS)


def _add_inner_port(server: grpc.aio.Server, settings: Settings) -> int:
    address = f"{_INNER_HOST}:0"
    try:
        if not (settings.tls_cert_file and settings.tls_key_file):
            return server.add_insecure_port(address)
        pair = settings.tls_key_file.read_bytes(), settings.tls_cert_file.read_bytes()
        clients = settings.tls_client_ca_file.read_bytes() if settings.tls_client_ca_file else None
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair], clients, bool(clients)))
    except RuntimeError:
        raise unusable(settings.grpc_address, "GRPC_ADDRESS", "gRPC cannot use it") from None


class _Pipe(asyncio.Protocol):
    """Writes what it receives to the other end's connection, no faster than that takes it."""

    transport: asyncio.Transport

    def __init__(self, other: "_Pipe | None" = None) -> None:
        self.other = other

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.other:
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        if self.other:
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other:
            self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other:
            self.other.transport.close()
        self.other = None


class _Front(_Pipe):
    """An exporter's connection. Unless its first bytes are of another protocol, it is piped to gRPC."""

    def __init__(self, exports: Exports, port: int, *, tls: bool) -> None:
        super().__init__()
        self._exports, self._port, self._tls = exports, port, tls
        self._is_new = True

    def data_received(self, data: bytes) -> None:
        is_new, self._is_new = self._is_new, False
        if not is_new:
            super().data_received(data)
        elif mismatch := mismatch_of(data, grpc=True, tls=self._tls):
            hint = self._exports.refuse_connection(mismatch).encode()
            self.transport.write(_BAD_REQUEST % (len(hint), hint))
            self.transport.write_eof()  # Closing before its body is read would lose the reply.
        else:
            self.transport.pause_reading()
            self._connecting = asyncio.create_task(self._connect(data))

    async def _connect(self, start: bytes) -> None:
        loop = asyncio.get_running_loop()
        try:
            _, self.other = await loop.create_connection(partial(_Pipe, self), _INNER_HOST, self._port)
        except OSError:
            self.transport.close()
        else:
            self.transport.resume_reading()
            self.data_received(start)


def _encoding(message: bytes) -> str:
    """gRPC does not say whether a message is compressed. No export starts as gzip or zlib does."""
    return (
        "gzip"
        if message.startswith(b"\x1f\x8b")
        else "deflate"
        if message.startswith(b"\x78")
        else "identity"
    )


async def _export(exports: Exports, readers: _Readers, signal: Signal, _: object, context: Context) -> bytes:
    metadata: dict[str, Any] = dict(iter(context.invocation_metadata() or ()))
    try:
        with exports.admit(signal, metadata.get("authorization", "")) as request:
            body = await readers.read(context)
            exports.grow(request, len(body))
            rejections = await exports.export(request, body, encoding=_encoding(body))
    except RefusedError as refused:
        trailers = [("grpc-status-details-bin", refused.status().SerializeToString())]
        if refused.refusal is Refusal.RETRY:  # Where Python's exporter looks for it.
            trailers.append(("google.rpc.retryinfo-bin", retry_info().SerializeToString()))
        context.set_trailing_metadata(tuple(trailers))
        context.set_code(_CODES[refused.refusal.grpc_code])
        context.set_details(str(refused))
        return b""
    return reply_to(signal, rejections).SerializeToString()
