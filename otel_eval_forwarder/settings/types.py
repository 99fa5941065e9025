"""How a setting is declared, and the kinds of value that settings take, read as people type them."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
)

PREFIX = "EVAL_FORWARDER_"

# Azure's own names keep their spelling. The first is the one that messages and docs use.
AZURE_NAMES = {
    "foundry_endpoint": ("FOUNDRY_PROJECT_ENDPOINT", "AZURE_AI_PROJECT_ENDPOINT"),
    "foundry_model": ("FOUNDRY_MODEL_NAME", "AZURE_AI_MODEL_DEPLOYMENT_NAME"),
    "appinsights_connection_string": ("APPLICATIONINSIGHTS_CONNECTION_STRING",),
    "appinsights_resource_id": ("APPINSIGHTS_RESOURCE_ID",),
    "agent_id": ("AGENT_ID",),
    "trace_lookback_hours": ("TRACE_LOOKBACK_HOURS",),
}


def variables(field: str) -> tuple[str, ...]:
    return AZURE_NAMES.get(field, (PREFIX + field.upper(),))


def setting(default: Any, description: str, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


class Group(BaseModel):
    model_config = ConfigDict(frozen=True, validate_default=True, allow_inf_nan=False, extra="forbid")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def dialable(self) -> "Address":
        """Where a client on this machine reaches a server that listens here."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)


def _address(value: Any) -> Address:
    match = re.fullmatch(r"(?:https?://)?(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):(\d{1,5})/?", str(value))
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError("it takes HOST:PORT, such as 127.0.0.1:4317, or 0.0.0.0:4317 for every interface")
    return Address(match[1] or match[2] or "0.0.0.0", int(match[3]))


def _items(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    items = re.split(r"[,\n]", value.removeprefix("[").removesuffix("]") if value[:1] == "[" else value)
    return tuple(dict.fromkeys(filter(None, (item.strip().strip("\"'") for item in items))))


def _pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [(name.strip(), rest.strip()) for name, _, rest in (i.partition("=") for i in _items(value))]
    if not all(name and rest for name, rest in pairs):
        raise ValueError("it takes NAME=VALUE pairs with commas between them")
    return tuple(pairs)


def _table(value: Any) -> Any:
    """Split each pair at the last `=`, since an agent's key may hold one."""
    if not isinstance(value, str):
        return value
    split = (f"{name}={rest}".rpartition("=") for name, rest in _pairs(value))
    return {name.strip(): rest.strip() for name, _, rest in split}


def _azure_url(value: str) -> str:
    url = urlsplit(value)
    if not url.hostname or not (
        url.scheme == "https" or (url.scheme == "http" and is_loopback(url.hostname))
    ):
        raise ValueError("it takes an https:// URL; plain http:// is allowed on loopback only")
    return value.rstrip("/")


def _share(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)? ?%", value):
        return float(value[:-1]) / 100
    return value


ListenAddress = Annotated[Address, PlainValidator(_address)]
Items = Annotated[tuple[str, ...], BeforeValidator(_items)]
Pairs = Annotated[tuple[tuple[str, str], ...], BeforeValidator(_pairs)]
AzureUrl = Annotated[str, AfterValidator(_azure_url)]
Table = BeforeValidator(_table)
Percent = BeforeValidator(_share)
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
