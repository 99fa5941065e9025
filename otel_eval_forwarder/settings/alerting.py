"""The settings for findings and alerts."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, SecretStr

from otel_eval_forwarder.settings.group import Group, setting
from otel_eval_forwarder.settings.types import AnyCase


def _web_url(value: str) -> str:
    try:
        url = urlsplit(value)
        usable = url.scheme in ("http", "https") and url.port != 0 and "@" not in url.netloc
        usable = usable and bool((url.hostname or "").encode("idna"))
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", value):
        raise ValueError("it takes an http:// or https:// URL, with no spaces and no user name")
    return value


_SECRET_URL = AfterValidator(lambda url: url and SecretStr(_web_url(url.get_secret_value())))
_BaseUrl = Annotated[str, AfterValidator(lambda url: _web_url(url).rstrip("/"))]


class Alerting(Group):
    """Findings and alerts"""

    webhook_url: Annotated[SecretStr | None, _SECRET_URL] = setting(
        None, "A Slack or Teams incoming webhook that gets each alert."
    )
    webhook_format: Annotated[Literal["slack", "teams"] | None, AnyCase] = setting(
        None, "`slack` or `teams`. Unset, Microsoft's hosts get Teams' form and all others Slack's."
    )
    webhook_user_text: bool = setting(
        False, "Whether an alert has its finding's label, which is users' words."
    )
    dashboard_url: _BaseUrl | None = setting(
        None, "Where people reach the pages, for the links in alerts. Unset, it is the admin address."
    )
