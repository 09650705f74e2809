"""Who may change settings, give orders and read the history."""

import base64
import stat

import pytest
from aiohttp.test_utils import make_mocked_request

from gpu_scaler.serve.access import is_from_this_machine
from gpu_scaler.service import protocol
from rig.scripted import ScriptedOllama
from rig.serve import Serve

CALLS = (protocol.SETTINGS, protocol.ORDERS, protocol.REPORT, protocol.FORECAST, protocol.TURNS, f"{protocol.TURNS}/x")
PAGES = ("/gpu-scaler", "/gpu-scaler/", "/metrics")


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    with ScriptedOllama() as scripted, Serve(tmp_path_factory.mktemp("home"), scripted.url) as server:
        yield server


def refusals(serve, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    answers = [serve.http.post(path, json={"releases": False}, headers=headers) for path in CALLS]
    answers += [serve.http.get(path, headers=headers) for path in PAGES]
    return {answer.status_code if answer.status_code in (401, 403) else None for answer in answers}


def test_a_program_on_this_machine_needs_no_key(serve):
    for host in ("localhost:1", "127.0.0.1", "[::1]:1", "host.docker.internal:11435"):
        assert refusals(serve, Host=host) == {None}


@pytest.mark.parametrize("sign", [{"Host": "rebound.example.com"}, {"X_Forwarded_For": "192.0.2.1"}, {"Host": "["}])
def test_anybody_else_needs_it(serve, sign):
    assert refusals(serve, **sign) == refusals(serve, **sign, Authorization="Bearer wrong") == {401}
    as_a_password = base64.b64encode(f"me:{serve.key}".encode()).decode()
    for authorization in (f"Bearer {serve.key}", f"bearer  {serve.key}", f"Basic {as_a_password}"):
        assert refusals(serve, **sign, Authorization=authorization) == {None}


@pytest.mark.parametrize(
    ("peer", "is_let_in"), [("127.0.0.1", True), ("::ffff:127.0.0.1", True), ("172.17.0.2", False)]
)
def test_a_host_header_alone_opens_nothing(peer, is_let_in):
    request = make_mocked_request("GET", "/metrics", {"Host": "localhost"}).clone(remote=peer)
    assert is_from_this_machine(request) == is_let_in


def test_a_web_page_is_refused_even_with_the_key(serve):
    key = {"Authorization": f"Bearer {serve.key}"}
    for origin in ("https://example.com", "http://localhost:3000", "null", serve.url):
        assert refusals(serve, Origin=origin, **key) == {403}
    assert refusals(serve, Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="iframe", **key) == {403}
    as_a_form = serve.http.post(protocol.ORDERS, content='{"releases": true}', headers={"Content-Type": "text/plain"})
    assert as_a_form.status_code == 403
    by_a_link = serve.http.get("/gpu-scaler", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert by_a_link.is_success and not any(name.startswith("access-control") for name in by_a_link.headers)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[", "not JSON"),
        ('{"releases": "perhaps"}', "'releases'"),
        ('{"releases": true, "seconds": 1e99}', "up to a week"),
        (" " * (2 << 20), "limit of 1 MiB"),
    ],
    ids=["broken", "wrong type", "too long a time", "too large"],
)
def test_a_bad_message_is_refused_with_its_cause(serve, body, cause):
    answer = serve.http.post(protocol.ORDERS, content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code == 400 and cause in answer.json()["error"]


def test_the_key_is_its_owners_alone_and_lasts(serve):
    assert stat.S_IMODE((serve.folder / ".config/gpu-scaler/key").stat().st_mode) == 0o600
    assert serve.run("serve", "--key").stdout.strip() == serve.key and len(serve.key) > 40


def test_only_its_own_user_on_this_machine_may_stop_it(serve):
    key = {"Authorization": f"Bearer {serve.key}"}
    for headers in ({}, key | {"X-Forwarded-For": "192.0.2.1"}, key | {"Origin": "https://example.com"}):
        assert serve.http.post("/gpu-scaler/v1/stop", json={}, headers=headers).status_code == 403
    assert "stops once" not in serve.log


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (protocol.ORDERS, '{"releases": true, "seconds": NaN}'),
        (protocol.REPORT, '{"seconds": NaN}'),
        (protocol.REPORT, '{"seconds": -Infinity}'),
        (protocol.SETTINGS, '{"tenants": [{"kind": "ComfyUI", "url": "http://127.0.0.1:99999"}]}'),
        (protocol.SETTINGS, '{"tenants": [{"kind": "ComfyUI", "url": "http://127.0.0.1:port"}]}'),
        (protocol.TURNS, '{"tenant": {"kind": "ComfyUI", "url": "http://127.0.0.1:99999"}}'),
    ],
)
def test_a_number_that_is_none_and_a_port_that_is_none_are_refused(serve, path, body):
    assert serve.http.post(path, content=body, headers={"Content-Type": "application/json"}).status_code == 400


def test_a_wrong_key_is_told_from_none(serve):
    elsewhere = {"X-Forwarded-For": "192.0.2.1"}
    assert "needs the key" in serve.http.get("/metrics", headers=elsewhere).text
    assert "is wrong" in serve.http.get("/metrics", headers=elsewhere | {"Authorization": "Bearer other"}).text
