import ssl

import grpc
import pytest
import trustme

from tests.receiver.clients import call, fresh
from tests.support.sidecar import Sidecar, fetch
from tests.support.traffic import export, traces

PROTOBUF = {"Content-Type": "application/x-protobuf"}


def tls_settings(folder, authority):
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return {"tls_cert_file": folder / "cert.pem", "tls_key_file": folder / "key.pem"}


def clients(authority, identity=None):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    if identity:
        identity.configure_cert(context)
    pair = (identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes()) if identity else ()
    return context, grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pair)


def test_tls_and_a_token_from_a_file_guard_both_ports(tmp_path):
    authority = trustme.CA()
    (tmp_path / "token").write_text("open-sesame\r\n")
    context, credentials = clients(authority)
    with Sidecar(
        tmp_path, otlp_token_file=tmp_path / "token", **tls_settings(tmp_path, authority)
    ) as sidecar:
        url, body = f"https://{sidecar.http}/v1/traces", traces([1])
        for wrong in ("", "Bearer", "Bearer open", "Basic open-sesame"):
            assert fetch(url, body, PROTOBUF | {"Authorization": wrong}, context)[0] == 401
            with pytest.raises(grpc.RpcError) as raised:
                call(sidecar.grpc, body, credentials=credentials, metadata=[("authorization", wrong)])
            assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert sidecar.metric("open_traces") + sidecar.metric("traces_total") == 0

        right = {"authorization": "Bearer open-sesame"}
        assert fetch(url, body, PROTOBUF | right, context)[0] == 200
        assert call(sidecar.grpc, traces([2]), credentials=credentials, metadata=list(right.items())) == b""
        with pytest.raises(grpc.RpcError):
            call(sidecar.grpc, body, metadata=list(right.items()))
        sidecar.settled(2)
        assert "open-sesame" not in sidecar.log + sidecar.metrics()


def test_mutual_tls_admits_only_the_authority_s_clients(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    settings = tls_settings(tmp_path, authority)
    with Sidecar(tmp_path, tls_client_ca_file=tmp_path / "ca.pem", **settings) as sidecar:
        url = f"https://{sidecar.http}/v1/traces"
        for stranger in (None, trustme.CA().issue_cert("agent.example")):
            context, credentials = clients(authority, stranger)
            with pytest.raises(OSError):  # noqa: PT011 (an alert or a reset, whichever comes first)
                fetch(url, traces([1]), PROTOBUF, context)
            with pytest.raises(grpc.RpcError):
                call(sidecar.grpc, traces([1]), credentials=credentials)
        context, credentials = clients(authority, authority.issue_cert("agent.example"))
        assert fetch(url, traces([2]), PROTOBUF, context)[0] == 200
        assert call(sidecar.grpc, traces([3]), credentials=credentials) == b""
        sidecar.settled(2)


def test_a_key_that_is_not_the_certificate_s_stops_the_start(tmp_path):
    settings = tls_settings(tmp_path, trustme.CA())
    trustme.CA().private_key_pem.write_to_path(settings["tls_key_file"])
    result = Sidecar(tmp_path, **settings).run("serve")
    assert (result.returncode, "TLS_KEY_FILE" in result.stderr, "Traceback" in result.stderr) == (
        2,
        True,
        False,
    )


def test_a_web_page_of_another_site_cannot_export(sidecar):
    span, agent = fresh()
    for origin in ("https://other.example", "null", f"http://rebound.example:{sidecar.http.split(':')[1]}"):
        assert sidecar.post(export([span]), Origin=origin, Host=origin.partition("//")[2] or "x")[0] == 403
    assert not sidecar.metric("traces_total", agent=agent)
    assert sidecar.post(export([span]), Origin="https://shop.example", Sec_Fetch_Site="same-origin")[0] == 200


def test_the_wrong_protocol_for_a_port_gets_a_hint_in_the_log_and_on_the_first_page(tmp_path):
    with Sidecar(tmp_path) as sidecar:
        status, _, reply = fetch(f"http://{sidecar.grpc}/v1/traces", traces(range(500)), PROTOBUF)
        assert (status, sidecar.http in reply.decode()) == (400, True)
        for address, credentials in ((sidecar.http, None), (sidecar.grpc, grpc.ssl_channel_credentials())):
            with pytest.raises(grpc.RpcError):
                call(address, traces([1]), credentials=credentials)
        page = fetch(f"http://{sidecar.admin}/")[2].decode()
        for hint in (
            f"sent HTTP to the gRPC port. Point it at {sidecar.http}",
            f"sent gRPC to the HTTP port. Point it at {sidecar.grpc}",
            "used TLS, which is off here",
        ):
            assert hint in sidecar.log
            assert hint in page
        assert "Exports are being refused" in page
        assert "Traceback" not in sidecar.log
