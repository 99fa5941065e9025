"""OTLP over gRPC.

`Export` is unary, but is served as a client stream, which is the same on the wire. That way a message
is read only after its token is checked and there is room for it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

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
from otel_eval_forwarder.settings import Settings

Context = grpc.aio.ServicerContext[Any, Any]

# A message's size is unknown until it is read, so these bound the memory of reading.
_QUICK_READS, _SLOW_READS = 3, 5
_SLOW_SECONDS = 0.5
_UNASKED_BYTES = 2**19  # For each call that waits.
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class _Readers:
    """A read that takes long gives up its place, so that stalled calls hold up no others.

    Of too many slow reads, the oldest is told to retry.
    """

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_QUICK_READS)
        self._slow: list[asyncio.Timeout] = []

    async def read(self, context: Context) -> bytes:
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await self._places.acquire()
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
        for older in self._slow[:-_SLOW_READS]:
            if not older.expired():
                older.reschedule(0)


@asynccontextmanager
async def serve_grpc(settings: Settings, exports: Exports) -> AsyncIterator[None]:
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", exports.limit),
            # Otherwise gRPC widens its windows and takes in whole messages before they are asked for.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", _UNASKED_BYTES),
            ("grpc.so_reuseport", 0),  # Otherwise a second process would quietly share the port.
            ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
            ("grpc.keepalive_permit_without_calls", 1),
        ]
    )
    readers = _Readers()
    for signal in Signal:
        method: Any = grpc.stream_unary_rpc_method_handler(partial(_export, exports, readers, signal))
        handler = grpc.method_handlers_generic_handler(signal.grpc_service, {"Export": method})
        server.add_generic_rpc_handlers([handler])
    _add_port(server, settings)
    await server.start()
    try:
        yield
    finally:
        await server.stop(GRACE_SECONDS)


def _add_port(server: grpc.aio.Server, settings: Settings) -> None:
    address = settings.grpc_address
    bind(address, "GRPC_ADDRESS").close()  # gRPC itself does not say why it cannot.
    try:
        if settings.tls_cert_file and settings.tls_key_file:
            pair = settings.tls_key_file.read_bytes(), settings.tls_cert_file.read_bytes()
            clients = settings.tls_client_ca_file.read_bytes() if settings.tls_client_ca_file else None
            server.add_secure_port(str(address), grpc.ssl_server_credentials([pair], clients, bool(clients)))
        else:
            server.add_insecure_port(str(address))
    except RuntimeError:
        raise unusable(address, "GRPC_ADDRESS", "gRPC cannot use it") from None


async def _export(exports: Exports, readers: _Readers, signal: Signal, _: object, context: Context) -> bytes:
    metadata: dict[str, Any] = dict(iter(context.invocation_metadata() or ()))
    try:
        with exports.admit(signal, metadata.get("authorization", "")) as request:
            body = await readers.read(context)
            exports.grow(request, len(body))
            rejections = await exports.export(request, body)
    except RefusedError as refused:
        trailers = [("grpc-status-details-bin", refused.status().SerializeToString())]
        if refused.refusal is Refusal.RETRY:  # Where Python's exporter looks for it.
            trailers.append(("google.rpc.retryinfo-bin", retry_info().SerializeToString()))
        context.set_trailing_metadata(tuple(trailers))
        context.set_code(_CODES[refused.refusal.grpc_code])
        context.set_details(str(refused))
        return b""
    return reply_to(signal, rejections).SerializeToString()
