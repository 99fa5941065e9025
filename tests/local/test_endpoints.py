"""Where a call goes, and what it carries."""

from types import SimpleNamespace

import httpx2
import pytest
from pydantic import ValidationError

from otel_eval_forwarder.judging.judge import JudgeError
from otel_eval_forwarder.judging.local.chat import ChatModel
from otel_eval_forwarder.judging.local.prompts import Prompt

PROMPT = Prompt(({"role": "user", "content": "Rate this."},), 800, {"type": "object"})
AZURE = "https://shop.openai.azure.com"


@pytest.fixture
def sent(settings_with):
    """The request that the settings lead to. It never leaves the process."""

    def request(**given):
        seen, chat = [], ChatModel(settings_with(**given))
        reply = httpx2.Response(200, json={"choices": [{"message": {"content": "{}"}}]})
        chat._client._client = httpx2.Client(
            transport=httpx2.MockTransport(lambda each: seen.append(each) or reply)
        )
        chat._credential = SimpleNamespace(get_token=lambda scope: SimpleNamespace(token=scope))
        chat.complete(PROMPT)
        return seen[0]

    return request


@pytest.mark.parametrize(
    ("typed", "called", "header"),
    [
        ("http://ollama:11434/v1/", "http://ollama:11434/v1/chat/completions", "authorization"),
        (
            "https://x.test/openai/v1/chat/completions",
            "https://x.test/openai/v1/chat/completions",
            "authorization",
        ),
        (f"{AZURE}/", f"{AZURE}/openai/v1/chat/completions", "api-key"),
        (f"{AZURE}/openai/v1/", f"{AZURE}/openai/v1/chat/completions", "api-key"),
        (
            f"{AZURE}/openai/deployments/j/chat/completions?api-version=2025-01-01-preview",
            f"{AZURE}/openai/deployments/j/chat/completions?api-version=2025-01-01-preview",
            "api-key",
        ),
        (
            "https://x.test/openai/deployments/j",
            "https://x.test/openai/deployments/j/chat/completions?api-version=2024-10-21",
            "api-key",
        ),
    ],
)
def test_a_url_is_taken_as_people_paste_it(sent, typed, called, header):
    request = sent(judge_url=typed, judge_api_key="secret")
    assert str(request.url) == called
    assert [name for name, value in request.headers.items() if "secret" in value] == [header]


def test_only_azure_gets_an_entra_token(sent, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another service")
    assert (
        sent(judge_url=AZURE).headers["authorization"]
        == "Bearer https://cognitiveservices.azure.com/.default"
    )
    assert "authorization" not in sent(judge_url=f"{AZURE}.x.test/openai/deployments/j").headers


@pytest.mark.parametrize(
    ("reasoning", "parameters"),
    [(False, {"max_tokens": 4000, "temperature": 0}), (True, {"max_completion_tokens": 60_000})],
)
def test_a_call_asks_for_json_of_a_bounded_length(settings_with, model, monkeypatch, reasoning, parameters):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    ChatModel(settings_with(judge_reasoning=reasoning)).complete(PROMPT)
    assert model.billed[0].body == {
        "model": "stand-in-model",
        "messages": list(PROMPT.messages),
        "response_format": {"type": "json_object"},
        **parameters,
    }


def test_a_key_that_the_server_repeats_is_not_kept(settings_with, model):
    model.inject(401, message="Wrong key: secret")
    with pytest.raises(JudgeError) as raised:
        ChatModel(settings_with(judge_api_key="secret")).complete(PROMPT)
    assert "Wrong key: [key]" in raised.value.in_full


@pytest.mark.parametrize(
    "given", [{"judge_url": "localhost:11434"}, {"judge_url": "http://h:x"}, {"judge_api_key": "a\nb"}]
)
def test_what_could_never_be_sent_is_refused_at_the_start(settings_with, given):
    with pytest.raises(ValidationError):
        settings_with(**given)
