"""The OTLP back ends that the settings name, checked at start-up."""

import re
import socket
import ssl
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from pydantic import SecretStr

from otel_eval_forwarder.errors import UsageError
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.otlp.tls import load_authorities, load_identity
from otel_eval_forwarder.settings import PREFIX, Settings
from otel_eval_forwarder.settings.types import Address

_HEADER = re.compile(r"\s*([\w.-]+)\s*=\s*([ -~]*?)\s*", re.ASCII)
_SIGNAL_PATH = re.compile(f"({'|'.join(signal.http_path for signal in Signal)})?/*$")


def base_url(stem: str, endpoint: str) -> SplitResult:
    """The setting `STEM_ENDPOINT`, less a signal's own path."""
    try:
        url = urlsplit(endpoint)
        usable = url.scheme in ("http", "https") and url.port != 0 and "@" not in url.netloc
        usable = usable and bool((url.hostname or "").encode("idna"))
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", endpoint):
        raise UsageError(
            f"{PREFIX}{stem}_ENDPOINT takes an http:// or https:// base URL, such as http://collector:4318. "
            f"Credentials go in {PREFIX}{stem}_HEADERS."
        )
    return url._replace(path=_SIGNAL_PATH.sub("", url.path), fragment="")


def headers(stem: str, secret: SecretStr | None) -> dict[str, str]:
    """The setting `STEM_HEADERS`, whose values may be percent-encoded."""
    text = secret.get_secret_value() if secret else ""
    pairs = [_HEADER.fullmatch(unquote(item)) for item in re.split(r"[,\n]", text) if item.strip()]
    if not all(pairs):
        raise UsageError(f"{PREFIX}{stem}_HEADERS takes ASCII NAME=VALUE pairs with commas between them.")
    return {pair[1].lower(): pair[2] for pair in pairs if pair}


# Where the relay sends, checked at start-up.

_LOOPBACK = {4: ip_address("127.0.0.1"), 6: ip_address("::1")}
_Ip = IPv4Address | IPv6Address


@dataclass(frozen=True)
class Target:
    url: SplitResult
    address: Address
    headers: dict[str, str] = field(repr=False)
    ca_file: Path | None
    identity: tuple[Path, Path] | None
    """A client certificate and its key."""


def check_settings(settings: Settings) -> None:
    if not settings.relay_endpoint:
        return
    address = target_of(settings).address
    listeners = {
        "GRPC": settings.grpc_address,
        "HTTP": settings.http_address,
        "ADMIN": settings.admin_address,
    }
    for name, listener in listeners.items():
        if address.port == listener.port and _reaches(address.host, listener.host):
            raise UsageError(
                f"{PREFIX}RELAY_ENDPOINT points at the sidecar itself ({name}_ADDRESS is {listener}). "
                "Point it at your tracing back end."
            )


def target_of(settings: Settings) -> Target:
    url = base_url("RELAY", settings.relay_endpoint or "")
    if settings.relay_protocol == "grpc" and (url.path or url.query):
        raise UsageError(
            f"{PREFIX}RELAY_ENDPOINT has a path, which gRPC cannot use. Remove it, or set "
            f"{PREFIX}RELAY_PROTOCOL=http/protobuf."
        )
    _check_tls(settings, url.scheme)
    certificate, key = settings.relay_cert_file, settings.relay_key_file
    return Target(
        url=url,
        address=Address(unquote(url.hostname or ""), url.port or (443 if url.scheme == "https" else 80)),
        headers=headers("RELAY", settings.relay_headers),
        ca_file=settings.relay_ca_file,
        identity=(certificate, key) if certificate and key else None,
    )


def _check_tls(settings: Settings, scheme: str) -> None:
    authorities, certificate, key = settings.relay_ca_file, settings.relay_cert_file, settings.relay_key_file
    if (authorities or certificate or key) and scheme != "https":
        raise UsageError(f"The relay has TLS files, so {PREFIX}RELAY_ENDPOINT must start with https://.")
    if bool(certificate) != bool(key):
        raise UsageError(
            f"A client certificate needs both {PREFIX}RELAY_CERT_FILE and {PREFIX}RELAY_KEY_FILE."
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authorities:
        load_authorities(context, "RELAY", authorities)
    if certificate:
        load_identity(context, "RELAY", certificate, key)


def _reaches(host: str, listener: str) -> bool:
    dialled = {_LOOPBACK[ip.version] if ip.is_unspecified else ip for ip in _resolve(host)}
    bound = _resolve(listener)
    if any(ip.is_unspecified for ip in bound):
        return any(map(_is_local, dialled))
    return bool(dialled & bound)


def _resolve(host: str) -> set[_Ip]:
    """A name that does not resolve yet is a back end that is still starting."""
    if host.lower().rstrip(".").rpartition(".")[2] == "localhost":
        return set(_LOOPBACK.values())
    try:
        found = [ip_address(host)]
    except ValueError:
        try:
            found = [ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
        except (OSError, UnicodeError):
            found = []
    return {getattr(ip, "ipv4_mapped", None) or ip for ip in found}


def _is_local(ip: _Ip) -> bool:
    """Only this machine's own addresses can be bound."""
    try:
        with socket.socket(socket.AF_INET if ip.version == 4 else socket.AF_INET6) as probe:
            probe.bind((str(ip), 0))
    except OSError:
        return ip.is_loopback
    return True
