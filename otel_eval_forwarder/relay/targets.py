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


def _base_url(stem: str, endpoint: str) -> SplitResult:
    """Read the setting `STEM_ENDPOINT`, without any signal's own path."""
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


def _headers(stem: str, secret: SecretStr | None) -> dict[str, str]:
    """Read the setting `STEM_HEADERS`, whose values may be percent-encoded."""
    text = secret.get_secret_value() if secret else ""
    pairs = [_HEADER.fullmatch(unquote(item)) for item in re.split(r"[,\n]", text) if item.strip()]
    if not all(pairs):
        raise UsageError(f"{PREFIX}{stem}_HEADERS takes ASCII NAME=VALUE pairs with commas between them.")
    return {pair[1].lower(): pair[2] for pair in pairs if pair}


_LOOPBACK = {4: ip_address("127.0.0.1"), 6: ip_address("::1")}
_Ip = IPv4Address | IPv6Address


@dataclass(frozen=True)
class Target:
    url: SplitResult
    headers: dict[str, str] = field(repr=False)
    protocol: str = "http/protobuf"
    ca_file: Path | None = None
    identity: tuple[Path, Path] | None = None
    """A client certificate and its key."""
    patient: bool = False
    """Whether data outlasts every refusal that does not fault the data itself, such as a wrong token.

    OTLP has a client drop it, which spares a busy relay's queue. Scores are few, and were paid for.
    """

    @property
    def address(self) -> Address:
        default_port = 443 if self.url.scheme == "https" else 80
        return Address(unquote(self.url.hostname or ""), self.url.port or default_port)

    def tls(self) -> ssl.SSLContext | None:
        """None if the defaults will do. Raises UsageError for a file that cannot be used."""
        if not self.ca_file and not self.identity:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.ca_file:
            load_authorities(context, "RELAY", self.ca_file)
        else:
            context.load_default_certs()
        if self.identity:
            load_identity(context, "RELAY", *self.identity)
        return context


def check_settings(settings: Settings) -> None:
    if settings.results_endpoint:
        results_target(settings)
    if not settings.relay_endpoint:
        return
    target = relay_target(settings)
    target.tls()
    address = target.address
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


def results_target(settings: Settings) -> Target:
    """The back end for score events."""
    url = _base_url("RESULTS", settings.results_endpoint or "")
    return Target(url, _headers("RESULTS", settings.results_headers), patient=True)


def relay_target(settings: Settings) -> Target:
    url = _base_url("RELAY", settings.relay_endpoint or "")
    if settings.relay_protocol == "grpc" and (url.path or url.query):
        raise UsageError(
            f"{PREFIX}RELAY_ENDPOINT has a path, which gRPC cannot use. Remove it, or set "
            f"{PREFIX}RELAY_PROTOCOL=http/protobuf."
        )
    authorities, certificate, key = settings.relay_ca_file, settings.relay_cert_file, settings.relay_key_file
    if (authorities or certificate or key) and url.scheme != "https":
        raise UsageError(f"The relay has TLS files, so {PREFIX}RELAY_ENDPOINT must start with https://.")
    if bool(certificate) != bool(key):
        raise UsageError(
            f"A client certificate needs both {PREFIX}RELAY_CERT_FILE and {PREFIX}RELAY_KEY_FILE."
        )
    identity = (certificate, key) if certificate and key else None
    headers = _headers("RELAY", settings.relay_headers)
    return Target(url, headers, settings.relay_protocol, authorities, identity)


def _reaches(host: str, listener: str) -> bool:
    dialled = {_LOOPBACK[ip.version] if ip.is_unspecified else ip for ip in _resolve(host)}
    bound = _resolve(listener)
    if any(ip.is_unspecified for ip in bound):
        return any(map(_is_local, dialled))
    return bool(dialled & bound)


def _resolve(host: str) -> set[_Ip]:
    """A name that does not resolve yet gives no address: its back end may still be starting."""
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
