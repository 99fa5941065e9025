"""The pages' addresses. They are relative, so that the pages also work under a proxy's path prefix."""

from dataclasses import dataclass
from datetime import datetime
from urllib.parse import urlencode

from msgspec.structs import asdict

from otel_eval_forwarder.admin.views.request import Query

_DEFAULTS = asdict(Query())


def path_of(name: str) -> str:
    return "" if name == "overview" else name


@dataclass(frozen=True)
class Links:
    """From one page."""

    name: str
    query: Query

    @property
    def kept(self) -> dict[str, str]:
        """The range and the filter, which every link and form carries on."""
        return _given({"since": self.query.since, "until": self.query.until, "find": self.query.find})

    def to(self, name: str, **parameters: object) -> str:
        return _address(path_of(name), parameters | self.kept | parameters)

    def here(self, **changes: object) -> str:
        return _address(path_of(self.name), asdict(self.query) | changes)

    def alike(self, path: str) -> str:
        """Another route with this page's parameters: its JSON, or the target of one of its forms."""
        return _address(path, asdict(self.query))


def _address(path: str, parameters: dict[str, object]) -> str:
    return f"./{path}?{urlencode(_given(parameters))}".removesuffix("?")


def _given(parameters: dict[str, object]) -> dict[str, str]:
    return {
        key: f"{value:%Y-%m-%dT%H:%M:%SZ}" if isinstance(value, datetime) else str(value)
        for key, value in parameters.items()
        if value != _DEFAULTS.get(key)
    }
