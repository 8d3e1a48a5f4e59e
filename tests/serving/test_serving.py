"""The server, over real sockets on loopback."""

import base64
import contextlib
import io
import json
import socket
import struct
import tempfile
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest
from box_helpers import scene
from helpers import FIXTURES, finished, model_file, picture, refusal, save
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from serving_helpers import LIMITS, NAMES, batcher_of, encoded, files, held, jpeg, serving, wait_for
from system_helpers import TERMINATE, needs_dev_full, send_signal, stoppable

import resnetkit
from resnetkit.results import Prediction
from resnetkit.serving import metrics

PATIENT = replace(LIMITS, upload_seconds=120)
FORM_START = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n'
FORM_END = b"\r\n--x--\r\n"


def png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model.safetensors"
    model_file(path, classes=NAMES)
    return path


@pytest.fixture(scope="module")
def batcher(model):
    return batcher_of(model)


@pytest.fixture(scope="module")
def client(batcher):
    with serving(batcher) as client:
        yield client


def scraped(client):
    """Each sample by its name and its labels' values, as Prometheus's own parser reads them."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = {}
    for family in families:
        for sample in family.samples:
            samples[sample.name, *sample.labels.values()] = sample.value
    return samples


def answers_by_class(samples):
    return {key[1]: value for key, value in samples.items() if key[0] == "resnetkit_answers_total"}


@contextlib.contextmanager
def half_sent(client, held_back=20):
    """Send all but a request's end. Yield a function that sends that and reads the reply."""
    body = FORM_START + jpeg() + FORM_END
    cut = len(body) - held_back
    head = (
        "POST /predict HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\nConnection: close\r\n"
    )
    head += f"Content-Type: multipart/form-data; boundary=x\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:

        def finish(rest=body[cut:]):
            connection.sendall(rest)
            return connection.recv(65536)

        connection.sendall(head.encode() + body[:cut])
        yield finish


def test_several_files_get_the_answers_of_predict(client, model, tmp_path):
    for seed in range(3):
        (tmp_path / f"{seed}.jpg").write_bytes(jpeg(seed))
    expected = resnetkit.load(model, precision="fp32").predict(
        [f"{seed}.jpg" for seed in range(3)], top=2
    )
    predictions = client.post("/predict?top=2", files=files(*map(jpeg, range(3)))).json()[
        "predictions"
    ]
    assert [(one["path"], one["label"], one["score"], len(one["top"])) for one in predictions] == [
        (one.path, one.label, pytest.approx(one.score, abs=1e-5), 2) for one in expected
    ]


def test_waiting_requests_share_a_batch_and_a_full_queue_refuses(client, batcher):
    def score(seed):
        answer = client.post("/predict", files=files(jpeg(seed)))
        return answer.json()["predictions"][0]["score"] if answer.is_success else answer.status_code

    alone = list(map(score, range(LIMITS.queue)))
    before = batcher.batches
    with ThreadPoolExecutor(LIMITS.queue) as pool:
        with held(batcher):
            together = pool.map(score, range(LIMITS.queue))
            while scraped(client)["resnetkit_queued_images",] < LIMITS.queue:
                wait_for(client, LIMITS.queue)
            refused = score(0)
        assert (refused, list(together)) == (503, pytest.approx(alone, abs=1e-5))
    assert batcher.batches - before <= 3


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"files": files(jpeg(), b"hello")}, 415, "1.jpg: not an image"),
        ({"files": files(b"")}, 415, "the file is empty"),
        ({"files": files(jpeg()[:-200])}, 415, "truncated"),
        ({"files": files(png_header(2000, 2000))}, 413, "1,000,000 pixels"),
        ({"files": files(png_header(99_999, 99_999))}, 413, "1,000,000 pixels"),
        ({"files": files(bytes(300_000))}, 413, "200,000 bytes"),
        ({"files": files(*[jpeg()] * 5)}, 413, "4 files"),
        ({"files": {"image": jpeg()}}, 400, "field 'file'"),
        ({"files": {"file": (None, "photo.jpg")}}, 400, "reads no path"),
        ({"json": {"file": "photo.jpg"}}, 400, "multipart"),
        ({"files": files(jpeg()), "params": {"top": 0}}, 422, "top"),
        ({"files": files(jpeg()), "params": {"min_score": "nan"}}, 422, "min_score"),
        ({"files": files(jpeg()), "params": {"min-score": 0.9}}, 422, "spelt min_score"),
        (
            {"files": files(jpeg()), "headers": {"Authorization": b"Bearer \xe9"}},
            401,
            "Wrong token",
        ),
        ({"files": files(jpeg()), "headers": {"Authorization": ""}}, 401, "needs its token"),
    ],
)
def test_a_bad_request_names_its_cause(client, tmp_path, request_, status, cause):
    save(picture(0, 0), tmp_path / "photo.jpg")
    answer = client.post("/predict", **request_)
    assert (answer.status_code, cause in answer.text) == (status, True), answer.text
    assert client.get("/health").json()["queued"] == 0


def test_health_answers_a_head_request(client):
    answer = client.head("/health")
    assert (answer.status_code, answer.content) == (200, b"")


def test_the_limit_on_bytes_holds_without_a_stated_length(client):
    parts = [FORM_START, *[bytes(50_000)] * 5]
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert client.post("/predict", content=iter(parts), headers=headers).status_code == 413


def test_a_stalled_or_abandoned_upload_gives_its_place_back(client):
    with half_sent(client) as finish:
        assert finish(b"").startswith(b"HTTP/1.1 408")
    with half_sent(client):
        wait_for(client, 1)
    wait_for(client, 0)


def test_a_damaged_body_is_never_a_fault_of_the_server(client):
    whole = FORM_START + jpeg() + FORM_END
    statuses = set()

    @given(
        start=st.integers(0, 250),
        length=st.integers(0, 30),
        junk=st.binary(max_size=6),
        charset=st.sampled_from(["", "; charset=x", "; charset=utf-16"]),
    )
    @example(start=whole.index(b"a.jpg"), length=1, junk=b"\xff", charset="")  # only the name
    def post_damaged(start, length, junk, charset):
        body = whole[:start] + junk + whole[start + length :]
        headers = {"Content-Type": f"multipart/form-data; boundary=x{charset}"}
        status = client.post("/predict", content=body, headers=headers).status_code
        assert status in (200, 400, 413, 415)
        if body != whole:
            statuses.add(status)

    post_damaged()
    assert statuses >= {200, 400, 415}  # harmless damage is answered, and the rest is refused


def test_openapi_describes_the_upload_and_the_answer(client):
    described = client.get("/openapi.json").json()
    operation = described["paths"]["/predict"]["post"]
    assert operation["requestBody"]["content"]["multipart/form-data"]["schema"]["required"] == [
        "file"
    ]
    assert "label" in described["components"]["schemas"]["Prediction"]["properties"]
    assert operation["security"]


def test_stalled_uploads_do_not_fill_the_queue(model):
    with (
        serving(batcher_of(model), replace(PATIENT, queue=2)) as client,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(5):
            stack.enter_context(half_sent(client))
        wait_for(client, 5)
        assert client.post("/predict", files=files(jpeg(), jpeg())).status_code == 200
        assert scraped(client)["resnetkit_uploads",] == 5
        assert scraped(client)["resnetkit_queued_images",] == 0


def test_unfinished_uploads_share_a_limit_on_bytes(model):
    with serving(batcher_of(model), replace(PATIENT, arriving_bytes=len(jpeg()) + 500)) as client:
        with half_sent(client):
            wait_for(client, 1)
            refused = client.post("/predict", files=files(jpeg()))
        wait_for(client, 0)
        assert (refused.status_code, "at once" in refused.text) == (503, True)
        assert client.post("/predict", files=files(jpeg())).status_code == 200


def test_the_images_of_a_client_that_has_left_are_dropped(client, batcher):
    before = batcher.images
    left = scraped(client).get(("resnetkit_requests_total", "/predict", "499"), 0)
    with ThreadPoolExecutor(1) as pool:
        with held(batcher) as started:
            staying = pool.submit(client.post, "/predict", files=files(jpeg()))
            assert started.wait(60)
            with half_sent(client, held_back=0):
                wait_for(client, 2)
            wait_for(client, 1)
        assert staying.result().status_code == 200
    assert client.post("/predict", files=files(jpeg())).status_code == 200
    assert batcher.images - before == 2
    assert scraped(client)["resnetkit_requests_total", "/predict", "499"] - left == 1


@needs_dev_full
def test_a_full_temporary_folder_is_named(model, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with serving(batcher_of(model), replace(PATIENT, request_bytes=10**7)) as client:
        answer = client.post("/predict", files=files(bytes(2_000_000)))
        assert (answer.status_code, client.get("/health").json()["queued"]) == (507, 0)
    assert "temporary folder: No space left on device" in answer.json()["detail"]


def test_a_preview_is_upright_small_and_only_given_if_asked_for(client):
    upright, exif = picture(0, 3, (1200, 600)), Image.Exif()
    exif[0x0112] = 6
    upload = files(encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif))
    assert client.post("/predict", files=upload).json()["previews"] is None
    (preview,) = client.post("/predict?preview=true", files=upload).json()["previews"]
    shown = Image.open(io.BytesIO(base64.b64decode(preview["jpeg"])))
    assert preview["width"] == 1200
    assert preview["height"] == 600
    assert shown.size == (960, 480)
    assert dict(shown.getexif()) == {}
    assert np.abs(np.asarray(shown, float) - upright.resize(shown.size)).mean() < 3


def test_metrics_count_requests_and_objects_by_class():
    images = [scene(1002)[0], scene(1003)[0], scene(5, count=0)[0]]
    with serving(batcher_of(FIXTURES / "detector-1.onnx")) as client:
        upload = files(*(encoded(image, "PNG") for image in images))
        predictions = client.post("/predict", files=upload).json()["predictions"]
        client.post("/predict", files=files(b"text"))
        assert client.get("/metrics", headers={"Authorization": ""}).status_code == 401
        samples = scraped(client)
    labels = [one["label"] for prediction in predictions for one in prediction["objects"]]
    assert [one["label"] for one in predictions[0]["objects"]] == ["gem", "gem"]
    assert predictions[2]["objects"] == []
    assert answers_by_class(samples) == Counter(labels)
    assert samples["resnetkit_requests_total", "/predict", "200"] == 1
    assert samples["resnetkit_requests_total", "/predict", "415"] == 1
    assert samples["resnetkit_images_total",] == 3
    assert samples["resnetkit_unlabelled_images_total",] == 1
    assert samples["resnetkit_request_seconds_count", "/predict"] == 2
    assert samples["resnetkit_request_seconds_sum", "/predict"] > 0


def test_metrics_count_unfamiliar_photos():
    photos = [encoded(picture(colour, seed), "PNG") for colour, seed in [(0, 900), (3, 0), (3, 0)]]
    with serving(batcher_of(FIXTURES / "classifier-4.safetensors")) as client:
        client.post("/predict", files=files(*photos))
        samples = scraped(client)
    assert samples["resnetkit_images_total",] == 3
    assert samples["resnetkit_unfamiliar_images_total",] == 2


def test_neither_clients_nor_classes_can_add_series_without_bound(model, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_CLASS_SERIES", 2)
    names = ['a "b"\\\n', "\udce9", "c", "d", "\udce9"]
    batcher = batcher_of(model)
    remaining = iter(names)
    monkeypatch.setattr(
        batcher.predictor, "answer", lambda path, *rest: Prediction(path, next(remaining), 1.0)
    )
    with serving(batcher) as client:
        for number in range(len(names)):
            client.post("/predict", files=files(jpeg()))
            client.get(f"/nowhere/{number}")
        samples = scraped(client)
    assert answers_by_class(samples) == {names[0]: 1, "\\udce9": 2, "(other)": 2}
    assert {key[1:] for key in samples if key[0] == "resnetkit_requests_total"} == {
        ("/predict", "200"),
        ("(other)", "404"),
    }


def test_sigterm_finishes_the_request_in_flight_and_does_not_wait_for_a_stalled_one(model):
    process = stoppable("serve", model, "--port", 0, "--json", RESNETKIT_TOKEN="secret")
    try:
        address = process.stderr.readline().split()[-1]
        assert address.startswith("http://127.0.0.1:")
        client = httpx.Client(base_url=address, timeout=60, trust_env=False)
        with client, half_sent(client) as finish, half_sent(client) as stalled:
            assert client.post("/predict", files=files(jpeg())).status_code == 401
            wait_for(client, 2)
            send_signal(process, TERMINATE)
            with pytest.raises(httpx.TransportError):
                wait_for(client, 99)
            assert finish().startswith(b"HTTP/1.1 200")
            assert stalled(b"").startswith(b"HTTP/1.1 503")  # and not 408, after two minutes
        assert json.loads(finished(process)[0])["images"] == 1
    finally:
        process.kill()


def test_a_port_in_use_and_an_empty_token_are_refused(client, model):
    assert "Cannot listen" in refusal("serve", model, "--port", client.base_url.port)
    assert "not empty" in refusal("serve", model, "--token", "")


def test_a_model_that_cannot_run_gives_its_cause_and_the_server_goes_on(
    client, batcher, monkeypatch
):
    def out_of_memory(prepared):
        raise resnetkit.ResnetkitError("/home/ada/m.onnx ran out of memory.")

    with monkeypatch.context() as patch:
        patch.setattr(batcher.predictor, "run", out_of_memory)
        response = client.post("/predict", files=files(jpeg()))
    assert (response.status_code, response.json()) == (500, {"detail": "m.onnx ran out of memory."})
    assert client.post("/predict", files=files(jpeg())).status_code == 200
