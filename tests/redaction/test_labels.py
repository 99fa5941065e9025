"""A labelled value is masked in every ordinary form, and a fact under the same label is not."""

import json

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_eval_forwarder.otlp.bundles import Rejections
from otel_eval_forwarder.otlp.signals import Signal
from otel_eval_forwarder.redaction.placeholders import PLACEHOLDER
from tests.redaction.values import redactor
from tests.support.traffic import export, span

EVERYTHING = redactor()
# NAME stands for the label, and VALUE for the value.
FORMS = [
    "NAME: VALUE",
    "NAME=VALUE",
    "My NAME is VALUE.",
    "- **NAME:** VALUE\n- **Role:** admin",
    "**NAME**: `VALUE`",
    "<b>NAME:</b> VALUE<br>",
    "| Field | Value |\n|---|---|\n| NAME | VALUE |\n| Role | admin |",
    "| id | NAME | role |\n|---|---|---|\n| 17 | VALUE | admin |\n| 18 | VALUE | guest |",
    'id,NAME,role\r\n17,VALUE,admin\r\n18,"VALUE",guest',
    "Rows:\nNAME\tid\nVALUE\t17\nVALUE\t18\n",
    "<user><NAME>VALUE</NAME><role>admin</role></user>",
    "<ns:NAME>\n  <![CDATA[VALUE]]>\n</ns:NAME>",
    '<add key="NAME" value="VALUE"/>',
    '<property name="NAME">VALUE</property>',
    "<name>NAME</name>\n<value>VALUE</value>",
    "<tr><td>NAME</td><td>VALUE</td></tr>",
    '{"NAME": "VALUE", "role": "admin"}',
    '{"NAME": {"type": "text", "value": "VALUE"}, "role": "admin"}',
    '{"NAME": [{"old": "VALUE", "new": "VALUE"}]}',
    '[{"name": "NAME", "type": "string", "value": "VALUE"}, {"name": "role", "value": "admin"}]',
    '{"Value": "VALUE", "Key": "NAME"}',
    '{"key": "NAME", "value": {"stringValue": "VALUE"}}',
    '{"selector": "#NAME", "text": "VALUE"}',
    '[["NAME", "VALUE"], ["role", "admin"]]',
    "### NAME\nVALUE",
    '["run", "--NAME", "VALUE", "--role", "admin"]',
    "{'name': 'NAME', 'value': 'VALUE'}",
    "{'NAME': {'value': 'VALUE'}, 'role': 'admin'}",
    "[('NAME', 'VALUE')]",
    'Cut: {"name": "NAME", "value": "VALUE", "ro',
    "env:\n  - name: NAME\n    value: VALUE\n  - name: ROLE\n    value: admin",
    "NAME:\n  type: text\n  value: VALUE\nrole: admin",
    "NAME:\n  VALUE\n",
    "run --NAME VALUE --role admin",
    "run --NAME='VALUE'",
    "https://example.org/?NAME=VALUE&role=admin",
    "Server=db;NAME=VALUE;Role=admin",
    "Role | admin\nNAME | VALUE",
    "<NAME encrypted='false'>VALUE</NAME>",
    "<Name>NAME</Name><Type>String</Type><Value>VALUE</Value>",
    '{"k": "NAME", "v": "VALUE"}',
    '{"setting": "NAME", "value": "VALUE"}',
    '{"columns": ["id", "NAME", "role"], "rows": [[17, "VALUE", "admin"], [18, "VALUE", "guest2026"]]}',
]
LABELLED = [
    *((name, "Tr0ub4dor&3x") for name in ("password", "DB_PASS", "clientSecret", "X-API-Key", "PGPASSWORD")),
    *((name, "c81f5a0e77b24d69a3f0be12") for name in ("token", "AZURE_OPENAI_KEY", "api_key_prod")),
    ("ssn", "536904399"),
    ("phone_no", "5550132"),
    ("cardNumber", "4532123456789012"),
    ("IBAN", "GB12ABCD12345698765432"),
]


def masked(text):
    """As an attribute, so that the quick search of raw bytes must find it too. Placeholders become `#`."""
    sent = export([span(1, attributes={"a": text})])
    request = ExportTraceServiceRequest.FromString(EVERYTHING.export(Signal.TRACES, sent, Rejections()))
    result = request.resource_spans[0].scope_spans[0].spans[0].attributes[1].value.string_value
    assert EVERYTHING.text(result) == result
    return PLACEHOLDER.sub("#", result)


def in_message(text):
    return json.dumps([{"role": "tool", "parts": [{"response": text}]}])


@pytest.mark.parametrize("form", FORMS)
def test_a_labelled_value_of_any_kind_is_masked_whole(form):
    for name, value in LABELLED:
        sent, expected = (form.replace("NAME", name).replace("VALUE", one) for one in (value, "#"))
        assert masked(sent) == expected
        assert masked(in_message(sent)) == in_message(expected)


@pytest.mark.parametrize(
    "text",
    [
        "curl -sS \\\n  -u admin:«hunter» https://example.org",
        "curl --user 'admin:«two words»' x",
        "mysql -u root -p«hunter» shop; sshpass -p '«hunter»' ssh db",
        "redis-cli -h db -a «hunter» ping; my password's «hunter2», пароль: «hunter2»",
        "CREATE USER a IDENTIFIED BY '«hunter»'; ALTER ROLE a PASSWORD '«hunter2»'",
        'requests.get(url, auth=("ada", "«hunter»"))',
        "export DB_PASS=«hunter» SMTP_PW=«a&b=c» GITHUB_TOKEN=«abc123»",
        "User: ada, Password: «swordfish»",
        "Password: «p&ssw;rd,<1>!» and more",
        "login?password=«a%20b%26c1»&next=/",
        "password = «swordfish»\npassphrase: «the cat is on the mat»",
        "The password for the admin account is «Winter2026!»",
        "Mein Passwort lautet «Kx7mq29Lp». Mon mot de passe est «Kx7mq29Lp». Mi contraseña es «Kx7mq29Lp»",
        "Your password has been set to «Kx7mq29Lp».",
        "run --password \\\n  «hunter»",
        "curl -u «key_a91bc77de02f44aa»: -b 'sid=«x81kd0»; t=«y77qp1»' https://example.org",
        "DBPASS=«hunter» SECRET_KEY_BASE=«a91bc77de02f44aa»",
        "| Password (admin) | «hunter» |",
        "<password>\n  <plain>«hunter»</plain>\n</password>",
        "- value: «hunter»\n  name: DB_PASSWORD",
        '{"cookies": [{"name": "sid", "value": "«x81kd0aa»"}]}',
        "Pwd={«ab;cd12»};Uid=sa",
        '{"credentials": {"user": "ada", "pass": "«hunter»"}}',
        "Authorization: Key «abcdefghijklmnopqrstuvwx»\nAuthorization: ApiKey «0123456789012345678»",
        "パスワードは«hunter2»です",
        "postgres://app:«p@ss»@db.example.org/shop",
        "Cookie: theme=«dark»; sid=«8f2a»; csrf=«Zx9==»",
        "Set-Cookie: sid=«8f2a»; Path=/; Expires=Wed, 21 Oct 2026 07:28:00 GMT; HttpOnly",
        '{"cookie": "a=«b1»; c=«d2»", "cookies": {"sid": "«8f2a9c1d»"}}',
        "curl -H 'Authorization: token «c81f5a0e77b2»' -H 'Accept: */*'",
        "Authorization: SSWS «00aB3dE9fG»\nProxy-Authorization: Basic «dXNlcjpwYXNz»",
        'Authorization: Digest «username="ada", response="6629fae4"»',
        "Authorization: AWS4-HMAC-SHA256 «Credential=AB/20260101, Signature=fe5f80f7»",
        '{"Authorization": "«c81f5a0e77b24d69a3f0»", "headers": {"authorization": ["ApiKey «aB3dE9fG»"]}}',
        '{"api_keys": {"search": "«aB3dE9fG»", "owner_id": "u1234567"}, "password": "«two words»"}',
        "{'value': '«hunter»', 'name': 'password'}",
        "Upgraded the server «52.12.0.4», and blocked «1.0.0.4». Update «10.0.0.4» too.",
    ],
)
def test_secrets_in_commands_headers_and_sentences(text):
    expected = "".join(
        part.partition("»")[2] if n else part for n, part in enumerate(text.replace("«", "#«").split("«"))
    )
    assert masked(text.replace("«", "").replace("»", "")) == expected


@pytest.mark.parametrize(
    "text",
    [
        '{"authorization": "approved", "prior_authorization": "denied", "has_password": "false"}',
        '{"prior_authorization": "PA2026X00123456789", "authorization": "AUTH-2026-00012345"}',
        '{"authorization": "pending review", "password": "must be at least 8 characters", "secret": "no"}',
        '{"next_page_token": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA", "NextToken": "aB3dE9fGaB3dE9fG1"}',
        "/items?pageToken=CiAKGjBpNDd2Nmp2Zml2cXRw&idempotency_key=aB3dE9fGaB3dE9fG1",
        '{"password": {"type": "string", "description": "At least 8", "format": "password"}}',
        '{"required": ["password", "address2"], "x": ["api_key", "user_id"], "pass": 1200, "fail": 3}',
        '{"secret_name": "prod-db-2026", "password_changed_at": "2026-01-01", "boarding_pass": "BP12345X"}',
        '{"cookie": "chocolate chip", "token": "USDC", "key": "a8f3b2c1d4e5f6a7b8c9"}',
        '{"reset_password": "link"}',
        "cat secret | base64\nPasscode | Description",
        "- name: ROLE\n  value: admin\n- name: DB_PASSWORD\n  valueFrom: vault",
        "name: ROLE\nvalue: admin\n\nname: DB_PASSWORD\nvalue: ${DB_PASSWORD}",
        "S3_KEY=reports/2026/q1-summary.pdf and Pwd={password};Uid={user}",
        '{"phone": {"price": 1234567, "model": "X1"}, "card": {"id": "4111111111111112"}}',
        '{"role": "tool", "name": "reset_password", "content": "Done2026"}',
        "Authorization: approved by Dr. Lee\nAuthorization: code 4F7A21B9\nPassword: expired",
        "I forgot my password: help. The password is case-sensitive. Use --password to set it.",
        "| Name | Type |\n|---|---|\n| api_key | string |\n| password | The password of the user |",
        "Enter your name, password\nThen click, please",
        'api_key = os.environ["OPENAI_API_KEY"]\nconnect(password=password, token=get_token())',
        "def login(user: str, password: str):\n    self.password = password\n    if password == other: pass",
        'password = input("Password: ")\npassword: ${DB_PASSWORD}\napi_key=<your-key>\nPWD=/home/ada',
        'curl -H "Authorization: Bearer $TOKEN" -u "$USER:$PASS"; docker run -u 1000:1000; mysql -p shop',
        '{"pagination": {"token": "CiAKGjBpNDd2Nmp2Zml2cXRw"}, "pwd": "/home/ada/Projects"}',
        '{"title": "Your password", "text": "Settings, then 2FA"}',
        "How to change your password\n1. Open Settings\nForgot password\nhttps://example.org/reset?v=2",
        "The bearer responsibilities, and Password: ********",
        "git clone git@github.com:ada/shop.git; scp a deploy@db.example.org:/tmp; ssh root@db.example.org",
        "## [3.12.0.4] - 2026-05-02, upgraded from 3.11.2.7 to 3.12.1.4",
        'Newtonsoft.Json 13.0.1.0, shop-2.5.1.3.tar.gz and {"appVersion": "10.2.3.4"}',
    ],
)
def test_facts_stay(text):
    assert masked(text) == text


def test_labels_in_structured_attributes():
    sent = span(1, attributes={"headers.0.name": "X-API-Key", "headers.0.value": "hunter"})
    arguments = sent.attributes.add(key="process.command_args").value.array_value.values
    for text in ("run", "--password", "hunter", "kept"):
        arguments.add(string_value=text)
    nested = sent.attributes.add(key="password").value.kvlist_value.values
    nested.add(key="value").value.string_value = "hunter"
    result = EVERYTHING.export(Signal.TRACES, export([sent]), Rejections())
    assert (b"hunter" in result, result.count(b"[SECRET_"), b"kept" in result) == (False, 3, True)


def test_a_value_on_the_edge_of_a_window_of_a_long_text_is_masked_once():
    for shift in range(-24, 4, 3):
        filler = "é" * 100 + " " * (2**18 - 200 + shift)
        assert masked(f"{filler}password: hunter2 and more") == f"{filler}password: # and more"


def test_a_picture_stays_whole_and_a_text_of_many_megabytes_is_still_masked_and_valid():
    picture = "Qk" * 2**22 + "+AKIAIOSFODNN7EXAMPLE/" + "Qk" * 99
    sent, expected = (
        json.dumps([{"a": picture, "b": in_message(f"pwd: {one}")}]) for one in ("hunter2", "#")
    )
    is_expected = masked(sent) == expected
    assert is_expected
