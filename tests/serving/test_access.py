"""Who may use the server. Every socket here is on loopback, whatever address it claims."""

import contextlib
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from helpers import FIXTURES, refusal
from serving_helpers import files, jpeg

import resnetkit
from resnetkit.serving import server

MODEL = FIXTURES / "export-1.onnx"
ANY_ADDRESS = "0.0.0.0"
PROXIED = {"Host": "photos.test", "Origin": "https://photos.test"}


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    def listen(host, port):
        class Disguised(socket.socket):
            def getsockname(self):
                return host, super().getsockname()[1]

        return Disguised(fileno=socket.create_server(("127.0.0.1", port)).detach())

    monkeypatch.setattr(server, "listen", listen)
    monkeypatch.delenv("RESNETKIT_TOKEN", raising=False)


@contextlib.contextmanager
def served(**options):
    """Run `resnetkit.serve`, and give a client and the notes that it showed."""
    started, notes = queue.Queue(), []

    class Announced(server._Server):
        def run(self, sockets):
            started.put((self, sockets[0].getsockname()[1]))
            super().run(sockets)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(server, "_Server", Announced)
        pool.submit(
            resnetkit.serve,
            MODEL,
            port=0,
            progress=lambda event: notes.append(event.text),
            **options,
        )
        running, port = started.get(timeout=60)
        try:
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False
            ) as client:
                yield client, notes
        finally:
            running.should_exit = True


def status_of_upload(client, headers=None):
    return client.post("/predict", files=files(jpeg()), headers=headers).status_code


def test_an_address_that_others_can_reach_gets_a_new_token_each_time():
    tokens = []
    for _ in range(2):
        with served(host=ANY_ADDRESS) as (client, notes):
            tokens.append(notes[0].split()[-1])
            assert (status_of_upload(client), client.get("/metrics").status_code) == (401, 401)
            assert status_of_upload(client, {"Authorization": f"Bearer {tokens[-1]}"}) == 200
            assert client.get("/health").status_code == 200  # Docker's health check has no token
    assert tokens[0] != tokens[1]


@pytest.mark.parametrize("host", [ANY_ADDRESS, "127.0.0.1"])
def test_a_server_that_is_open_to_all_answers_under_any_name(host):
    with served(host=host, open_to_all=True) as (client, _):
        assert status_of_upload(client, PROXIED) == 200


@pytest.mark.parametrize("host", [ANY_ADDRESS, "127.0.0.1"])
def test_the_users_token_is_not_printed_and_works_through_a_proxy(host):
    with served(host=host, token="secret") as (client, notes):
        assert status_of_upload(client, PROXIED) == 401
        assert status_of_upload(client, PROXIED | {"Authorization": "Bearer secret"}) == 200
    assert "secret" not in " ".join(notes)


def test_on_loopback_other_hosts_and_other_sites_are_refused():
    with served() as (client, _):
        for headers in [
            {"Host": "other.test"},
            {"Origin": "http://other.test"},
            {"Sec-Fetch-Site": "cross-site"},
        ]:
            answers = [
                client.get(route, headers=headers)
                for route in ("/", "/health", "/metrics", "/openapi.json")
            ]
            assert {
                status_of_upload(client, headers),
                *(answer.status_code for answer in answers),
            } == {403}
            assert "--open-to-all" in answers[0].json()["detail"]
        assert status_of_upload(client) == 200
        assert (
            status_of_upload(client, {"Host": "localhost:9", "Origin": "http://localhost:9"}) == 200
        )


def test_a_token_that_nobody_would_see_and_contrary_options_are_refused():
    with pytest.raises(resnetkit.ResnetkitError, match="Give token="):
        resnetkit.serve(MODEL, host=ANY_ADDRESS, port=0)
    assert "not both" in refusal("serve", MODEL, "--token", "secret", "--open-to-all")
