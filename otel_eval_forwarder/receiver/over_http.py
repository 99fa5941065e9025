"""OTLP over HTTP: protobuf and JSON on one port."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import hdrs, web
from google.protobuf import json_format
from google.protobuf.message import Message

from otel_eval_forwarder.memory import LARGE_BYTES
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.receiver.compression import ENCODINGS
from otel_eval_forwarder.receiver.exports import (
    READ_SECONDS,
    RETRY_SECONDS,
    WAIT_SECONDS,
    Exports,
    Refusal,
    RefusedError,
    Request,
    reply_to,
)
from otel_eval_forwarder.receiver.ports import GRACE_SECONDS, listen, tls_context
from otel_eval_forwarder.receiver.protocols import mismatch_of
from otel_eval_forwarder.settings import Settings

_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_SIGNALS = {signal.http_path: signal for signal in Signal}
_HEADERS = {
    Refusal.RETRY: {hdrs.RETRY_AFTER: str(RETRY_SECONDS)},
    Refusal.DENIED: {hdrs.WWW_AUTHENTICATE: "Bearer"},
    Refusal.NOT_POST: {hdrs.ALLOW: hdrs.METH_POST},
}


class _Connection(web.RequestHandler):
    """Looks at a connection's first bytes before they are parsed."""

    def __init__(self, server: web.Server, exports: Exports) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(server, loop=loop, access_log=None, auto_decompress=False)  # type: ignore[arg-type]
        self._exports, self._is_new = exports, True

    def data_received(self, data: bytes) -> None:
        if self._is_new and (mismatch := mismatch_of(data, grpc=False, tls=False)):
            self._exports.refuse_connection(mismatch)
        self._is_new = False
        super().data_received(data)


class _Server(web.Server):
    def __init__(self, exports: Exports) -> None:
        super().__init__(partial(_handle, exports))
        self._exports = exports

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, self._exports)


@asynccontextmanager
async def serve_http(settings: Settings, exports: Exports) -> AsyncIterator[None]:
    runner = web.ServerRunner(_Server(exports), shutdown_timeout=GRACE_SECONDS)
    async with listen(runner, settings.http_address, "HTTP_ADDRESS", tls_context(settings)):
        yield


async def _handle(exports: Exports, http: web.BaseRequest) -> web.Response:
    try:
        signal = _signal(http)
        with exports.admit(signal, http.headers.get(hdrs.AUTHORIZATION, "")) as request:
            _check_origin(http)
            encoding = _encoding(http)
            body = await _read(exports, request, http)
            rejections = await exports.export(request, body, encoding=encoding, is_json=_is_json(http))
    except RefusedError as refused:
        reply = _reply(http, refused.status(), refused.refusal.http_status)
        reply.headers.update(_HEADERS.get(refused.refusal, {}).items())
        return reply
    return _reply(http, reply_to(signal, rejections), 200)


def _signal(http: web.BaseRequest) -> Signal:
    # A base URL that ends in a slash makes some exporters send `//v1/traces`.
    signal = _SIGNALS.get("/" + http.raw_path.partition("?")[0].strip("/"))
    if signal is None:
        raise RefusedError(Refusal.NOT_FOUND, f"OTLP is received at {', '.join(_SIGNALS)}.")
    if http.method != hdrs.METH_POST:
        raise RefusedError(Refusal.NOT_POST, "OTLP is sent with POST.")
    return signal


def _check_origin(http: web.BaseRequest) -> None:
    """Any page that a developer opens can post to loopback. Behind a proxy, a site's own pages may."""
    if hdrs.ORIGIN in http.headers and http.headers.get("Sec-Fetch-Site") != "same-origin":
        raise RefusedError(Refusal.FROM_PAGE, "A web page of another site may not send exports here.")


def _is_json(http: web.BaseRequest) -> bool:
    return http.content_type == _JSON


def _encoding(http: web.BaseRequest) -> str:
    if http.content_type not in (_JSON, _PROTOBUF, "application/protobuf"):
        raise RefusedError(Refusal.UNSUPPORTED, f"Content-Type must be {_PROTOBUF} or {_JSON}.")
    encoding = http.headers.get(hdrs.CONTENT_ENCODING, "").strip().lower() or "identity"
    if encoding not in ENCODINGS:
        raise RefusedError(Refusal.UNSUPPORTED, "Content-Encoding must be gzip, deflate, zstd or absent.")
    return encoding


async def _read(exports: Exports, request: Request, http: web.BaseRequest) -> bytes:
    await exports.wait_for_room(announced := http.content_length or 0)
    exports.grow(request, announced)
    if http.headers.get(hdrs.EXPECT, "").lower() == "100-continue":
        await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        http.writer.output_size = 0  # The reply proper has not begun.
    body, is_large = io.BytesIO(), announced > LARGE_BYTES
    async with asyncio.timeout(READ_SECONDS):
        # A large request that stalls would keep its room from the others.
        while chunk := await asyncio.wait_for(http.content.readany(), WAIT_SECONDS if is_large else None):
            exports.grow(request, 0 if announced else len(chunk))
            body.write(chunk)
    return body.getvalue()


def _reply(http: web.BaseRequest, message: Message, status: int) -> web.Response:
    if _is_json(http) or http.method != hdrs.METH_POST:
        text = json_format.MessageToJson(message, indent=None)
        return web.Response(status=status, body=text.encode(), content_type=_JSON)
    return web.Response(status=status, body=message.SerializeToString(), content_type=_PROTOBUF)
