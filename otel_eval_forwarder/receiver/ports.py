"""Opens listening ports, and says why one cannot be opened."""

import os
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from otel_eval_forwarder.errors import ForwarderError
from otel_eval_forwarder.otlp.tls import load_authorities, load_identity
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.settings.types import Address

GRACE_SECONDS = (
    2  # The time that open requests get at a stop. A request that is cut off was never acknowledged.
)


def unusable(address: Address, setting: str, cause: str) -> ForwarderError:
    return ForwarderError(f"Cannot listen on {address}: {cause}. Free it, or set {PREFIX}{setting}.")


def bind(address: Address, setting: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(
            (address.host, address.port), family=family, dualstack_ipv6=address.host == "::"
        )
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number).lower() if number > 0 else "this machine has no such address"
        raise unusable(address, setting, cause) from None


@asynccontextmanager
async def listen(
    runner: web.BaseRunner, address: Address, setting: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    await runner.setup()
    try:
        await web.SockSite(runner, bind(address, setting), ssl_context=tls, backlog=1024).start()
        yield
    finally:
        await runner.cleanup()


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert_file:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    load_identity(context, "TLS", settings.tls_cert_file, settings.tls_key_file)
    if settings.tls_client_ca_file:
        load_authorities(context, "TLS_CLIENT", settings.tls_client_ca_file)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
