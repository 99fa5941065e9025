"""OTLP over HTTP: protobuf and JSON on one port."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import hdrs, web
from google.protobuf import json_format
from google.protobuf.message import Message

from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.receiver.compression import ENCODINGS
from otel_eval_forwarder.receiver.exports import (
    READ_SECONDS,
    RETRY_SECONDS,
    Exports,
    Refusal,
    RefusedError,
    Request,
    reply_to,
)
from otel_eval_forwarder.receiver.ports import GRACE_SECONDS, listen, tls_context
from otel_eval_forwarder.settings import Settings

_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_SIGNALS = {signal.http_path: signal for signal in Signal}
_HEADERS = {
    Refusal.RETRY: {hdrs.RETRY_AFTER: str(RETRY_SECONDS)},
    Refusal.DENIED: {hdrs.WWW_AUTHENTICATE: "Bearer"},
    Refusal.NOT_POST: {hdrs.ALLOW: hdrs.METH_POST},
}


@asynccontextmanager
async def serve_http(settings: Settings, exports: Exports) -> AsyncIterator[None]:
    server = web.Server(partial(_handle, exports), access_log=None, auto_decompress=False)
    runner = web.ServerRunner(server, shutdown_timeout=GRACE_SECONDS)
    async with listen(runner, settings.http_address, "HTTP_ADDRESS", tls_context(settings)):
        yield


async def _handle(exports: Exports, http: web.BaseRequest) -> web.Response:
    try:
        signal = _signal(http)
        with exports.admit(signal, http.headers.get(hdrs.AUTHORIZATION, "")) as request:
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
    exports.check_size(http.content_length or 0)
    if http.headers.get(hdrs.EXPECT, "").lower() == "100-continue":
        await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        http.writer.output_size = 0  # The reply proper has not begun.
    body = io.BytesIO()
    async with asyncio.timeout(READ_SECONDS):
        async for chunk in http.content.iter_any():
            exports.grow(request, len(chunk))
            body.write(chunk)
    return body.getvalue()


def _reply(http: web.BaseRequest, message: Message, status: int) -> web.Response:
    if _is_json(http) or http.method != hdrs.METH_POST:
        text = json_format.MessageToJson(message, indent=None)
        return web.Response(status=status, body=text.encode(), content_type=_JSON)
    return web.Response(status=status, body=message.SerializeToString(), content_type=_PROTOBUF)
