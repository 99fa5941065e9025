"""The settings for the local judge, and for rubrics."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, SecretStr

from otel_eval_forwarder.settings.group import Group, setting


def _base_url(value: str) -> str:
    """Plain HTTP is allowed anywhere: a model server in the same cluster rarely has a certificate."""
    url = urlsplit(value)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("it takes an http:// or https:// URL, such as http://localhost:11434/v1")
    return url._replace(path=url.path.rstrip("/").removesuffix("/chat/completions"), fragment="").geturl()


def _header_value(key: SecretStr) -> SecretStr:
    if not (key.get_secret_value().isascii() and key.get_secret_value().isprintable()):
        raise ValueError("it holds a line break or a character that no key has")
    return key


class LocalJudging(Group):
    """The local judge and rubrics"""

    judge_url: Annotated[str, AfterValidator(_base_url)] | None = setting(
        None, "An OpenAI-compatible base URL, or an Azure OpenAI endpoint. Unset means a dry run."
    )
    judge_model: str | None = setting(None, "The model that judges there; on Azure, its deployment's name.")
    judge_api_key: Annotated[SecretStr, AfterValidator(_header_value)] | None = setting(
        None, "Its key, if it needs one. Without a key, Azure OpenAI gets an Entra token."
    )
    judge_concurrency: int = setting(4, "The most calls to the model at once, for each replica.", ge=1, le=64)
    judge_timeout_seconds: float = setting(
        120, "How long one call may take. One that times out may be billed, so it is not repeated.", gt=0
    )
    judge_reasoning: bool = setting(
        False, "The model is a reasoning model: send no temperature, and allow 60,000 tokens of output."
    )
    rubrics_file: Path | None = setting(
        None, "A YAML file of your own criteria, one `NAME: CRITERION` each. Every judge applies them."
    )
