import asyncio
import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import httpx
import pytest
from PIL import Image

from fusekit import Dataset, File, Record
from fusekit.apps.serve import uploads
from fusekit.apps.serve.pool import PredictionPool
from fusekit.apps.serve.uploads import build_dataset
from fusekit.core.parallel import cores
from fusekit.inference.predictor import PredictOptions

MULTIPART = "Content-Type: multipart/form-data; boundary=b"
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'


@pytest.fixture
def scan(scans):
    return [("file", (name, (scans / "letter" / name).read_bytes())) for name in ("0.png", "0.txt")]


def get_status_before_body_ends(client, header, body=b""):
    """Send the headers and an incomplete `body`, and return the response status."""
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=30) as connection:
        head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\n{MULTIPART}\r\n{header}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return int(connection.recv(4096).split()[1])


def test_responses_match_the_predict_command(serve, cli, trained, scans, scan):
    second_upload = ("file", ("../<b>é.png", (scans / "report/1.png").read_bytes()))
    first, second = serve().post("/predict", files=[*scan, second_upload]).raise_for_status().json()
    expected = json.loads(cli("predict", trained, scans / "letter/0.png", "--format", "jsonl").stdout)
    assert first.pop("probabilities") == pytest.approx(expected.pop("probabilities"), abs=1e-5)
    assert first == pytest.approx(expected | {"path": "0.png"}, abs=1e-5)
    assert (second["path"], second["label"]) == ("../<b>é.png", "report")


def test_query_parameters_are_applied(serve, scan):
    client = serve()
    [prediction] = client.post("/predict?per_page=true&min_confidence=1", files=scan).json()
    assert (prediction["page"], prediction["label"]) == (1, None)
    response = client.post("/predict?min_confidence=80", files=scan)
    assert response.status_code == 400 and "min_confidence" in response.json()["detail"]


def test_sidecars_are_paired_as_in_a_directory():
    def list_pairs(*names):
        records = build_dataset([(name, name.encode()) for name in names]).records
        return [
            (record.id, "?" if record.error else "text" in record.inputs and record.inputs["text"].text())
            for record in records
        ]

    assert list_pairs("a.TXT", "a.png", "b.png", "c.txt") == [
        ("a.png", "a.TXT"),
        ("b.png", False),
        ("c.txt", "c.txt"),
    ]
    assert list_pairs("a.png", "a.jpg", "a.png.txt") == [("a.png", "a.png.txt"), ("a.jpg", False)]
    assert list_pairs("a.png", "a.jpg", "a.txt") == [("a.png", "?"), ("a.jpg", "?")]
    assert list_pairs("a.png", "a.txt", "a.txt") == [("a.png", "?")]
    assert list_pairs("a.png", "a.png") == [("a.png", False)] * 2


def test_unreadable_upload_gets_an_error_and_others_are_predicted(serve, scan):
    response = serve().post("/predict", files=[("file", ("empty.png", b"")), *scan])
    assert response.status_code == 422
    assert response.json()[0] == {"path": "empty.png", "error": "the file is empty"}
    assert response.json()[1]["label"] == "letter"


def test_only_multipart_file_content_is_accepted(serve, scans):
    client, path = serve(), str(scans / "letter/0.png")
    assert client.post("/predict", json={"file": path}).status_code == 415
    assert client.post("/predict", files={"file": (None, path)}).status_code == 400
    assert client.post("/predict", files={"image": ("a.png", b"x")}).status_code == 400
    assert client.post("/predict", files={"file": (path, path.encode())}).status_code == 422
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert client.post("/predict", content=b"nonsense", headers=headers).status_code == 400
    assert client.post("/predict", content=PART + b"cut short", headers=headers).status_code == 400


def test_oversized_body_is_rejected_before_it_is_fully_read(serve):
    client = serve(max_bytes=1000)
    assert get_status_before_body_ends(client, "Content-Length: 1001") == 413
    chunk = PART + b"x" * 1000
    assert (
        get_status_before_body_ends(
            client, "Transfer-Encoding: chunked", b"%x\r\n%s\r\n" % (len(chunk), chunk)
        )
        == 413
    )
    assert "1,000 bytes" in client.post("/predict", files={"file": b"x" * 3_000_000}).json()["detail"]


def test_upload_timeout_releases_its_slot(serve, scan, monkeypatch):
    client = serve(queue=0)
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "READ_TIMEOUT_SECONDS", 0.05)
        for _ in range(cores()):
            assert get_status_before_body_ends(client, "Content-Length: 1000", PART) == 408
    assert client.post("/predict", files=scan).status_code == 200


@contextmanager
def occupy_all_threads(client, classifier, scan):
    """Block every prediction thread with a request until the context exits."""
    encode = classifier.predictor.encode_documents
    busy, release = threading.Semaphore(0), threading.Event()

    def encode_after_release(*arguments):
        busy.release()
        release.wait(60)
        return encode(*arguments)

    classifier.predictor.encode_documents = encode_after_release
    with ThreadPoolExecutor(cores()) as clients:
        futures = []
        try:
            for _ in range(cores()):
                futures.append(clients.submit(client.post, "/predict", files=scan))
                assert busy.acquire(timeout=60)
            yield
        finally:
            release.set()
    assert {future.result().status_code for future in futures} == {200}


def test_full_queue_returns_503_and_health_still_responds(serve, classifier, scan):
    client = serve(queue=0)
    with occupy_all_threads(client, classifier, scan):
        assert get_status_before_body_ends(client, "Content-Length: 1000") == 503
        assert client.get("/health").json() == {"status": "ok"}
    assert client.post("/predict", files=scan).status_code == 200


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def single_thread_server(serve, classifier, monkeypatch):
    """Start a server with one thread, which predicts one batch per release of the semaphore `permits`."""
    monkeypatch.setattr("fusekit.apps.serve.pool.cores", lambda: 1)
    pools, predict_batch = [], classifier.predictor.predict_batch
    monkeypatch.setattr(
        "fusekit.apps.serve.app.PredictionPool",
        lambda *arguments: pools.append(PredictionPool(*arguments)) or pools[0],
    )
    server = SimpleNamespace(client=serve(queue=1), pool=pools[0], started=[], permits=threading.Semaphore(0))

    def predict_with_permit(batch, options):
        server.started.append(batch[0].record.id)
        server.permits.acquire(timeout=60)
        return predict_batch(batch, options)

    monkeypatch.setattr(classifier.predictor, "predict_batch", predict_with_permit)
    yield server
    server.permits.release(10_000)


@pytest.fixture(scope="module")
def long_pdf():
    stream, page = io.BytesIO(), Image.new("L", (60, 80), 255)
    page.save(stream, "PDF", save_all=True, append_images=[page] * 199)
    return [("file", ("long.pdf", stream.getvalue()))]


def send_request(client, path, files):
    """Send a complete request without reading the response, and return the open connection."""
    request = client.build_request("POST", path, files=files)
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request("POST", path, request.read(), dict(request.headers))
    return connection


def test_client_disconnect_cancels_work_and_releases_its_slot(single_thread_server, long_pdf, scan):
    connection = send_request(single_thread_server.client, "/predict?per_page=true", long_pdf)
    wait_until(lambda: single_thread_server.started)
    connection.close()
    wait_until(lambda: single_thread_server.pool.free_slot_count == 2)
    single_thread_server.permits.release(10_000)
    assert single_thread_server.client.post("/predict", files=scan).status_code == 200
    assert single_thread_server.started == ["long.pdf", "0.png"]


@pytest.mark.parametrize("path", ["/predict", "/predict?per_page=true"])
def test_request_cancelled_in_the_queue_is_never_started(single_thread_server, scan, path):
    with closing(send_request(single_thread_server.client, "/predict", scan)) as first:
        wait_until(lambda: single_thread_server.started)
        abandoned = send_request(single_thread_server.client, path, scan)
        wait_until(lambda: single_thread_server.pool.executor._work_queue.qsize())
        abandoned.close()
        wait_until(lambda: single_thread_server.pool.free_slot_count == 1)
        single_thread_server.permits.release(10_000)
        assert first.getresponse().status == 200
    assert single_thread_server.client.post("/predict", files=scan).status_code == 200
    assert len(single_thread_server.started) == 2


def test_short_request_overtakes_a_long_request(single_thread_server, long_pdf, scan):
    with closing(send_request(single_thread_server.client, "/predict?per_page=true", long_pdf)):
        wait_until(lambda: single_thread_server.started)
        with closing(send_request(single_thread_server.client, "/predict", scan)) as short:
            wait_until(lambda: single_thread_server.pool.executor._work_queue.qsize())
            single_thread_server.permits.release(2)
            assert short.getresponse().status == 200
    assert single_thread_server.started[:2] == ["long.pdf", "0.png"]


@pytest.mark.parametrize(("kind", "key"), [("regression", "interval"), ("multilabel", "labels")])
def test_every_task_is_served_and_described_with_its_columns(serve, table_runs, scans, scan, kind, key):
    client = serve(table_runs[kind])
    for files, image in ((scan[:1], str(scans / "letter/0.png")), ([], None)):
        [prediction] = (
            client.post("/predict", files=[*files, ("size", (None, "5"))]).raise_for_status().json()
        )
        [expected] = table_runs[kind].predict({"image": image, "size": 5})
        assert prediction[key] == pytest.approx(expected[key])
    openapi = client.get("/openapi.json").json()
    keys = openapi["components"]["schemas"]["Answer"]["properties"]
    assert prediction.keys() <= keys.keys() and "confidence" not in keys
    assert keys[key]["anyOf"][0]["type"] == "array"
    response = client.post("/predict?min_confidence=0.5", files=scan)
    assert response.status_code == 400 and "min_confidence" in response.json()["detail"]


def test_columns_are_required_once_and_with_a_single_document(serve, table_runs, scan):
    client, size = serve(table_runs["regression"]), ("size", (None, ""))
    assert "also takes size. Send each as a part" in client.post("/predict", files=scan).json()[0]["error"]
    assert client.post("/predict", files=[*scan, size]).status_code == 200
    for files in ([size, size], [scan[0], scan[0], size], [("colour", (None, "red"))]):
        response = client.post("/predict", files=files)
        assert response.status_code == 400 and "size" in response.json()["detail"]


def test_pending_requests_are_batched_with_their_own_options(classifier, scans, monkeypatch):
    monkeypatch.setattr("fusekit.apps.serve.pool.cores", lambda: 1)
    pool, release, encode, sizes = (
        PredictionPool(classifier, 8),
        threading.Event(),
        classifier.predictor.encode_documents,
        [],
    )
    monkeypatch.setattr(
        classifier.predictor,
        "encode_documents",
        lambda batch, step: sizes.append(len(batch)) or encode(batch, step),
    )
    pages = [classifier.records(scans / label / "0.png")[0] for label in ("letter", "report", "invoice")]
    broken = Record("broken.png", {"image": File(b""), "text": ""})

    async def submit_requests():
        pool.executor.submit(release.wait, 60)
        requests = zip([broken, *pages], (0, 0, 1, 0), strict=True)
        pending = asyncio.gather(
            *(
                pool.predict_dataset(Dataset([record], {}), PredictOptions(min_confidence=threshold))
                for record, threshold in requests
            )
        )
        await asyncio.sleep(0)
        release.set()
        return await pending

    results = [prediction.error or prediction.label for [prediction] in asyncio.run(submit_requests())]
    assert results == ["the file is empty", "letter", None, "invoice"]
    assert sizes == [3]


def test_uploads_are_not_written_to_disk(serve, scan, cache_dir, monkeypatch):
    client = serve()
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    padded = scan[0][1][1] + bytes(3_000_000)
    assert client.post("/predict", files={"file": ("big.png", padded)}).status_code == 200
    assert not [path for path in cache_dir.rglob("*") if path.is_file()]


def test_other_hosts_and_origins_are_rejected_on_loopback(serve, scan):
    client = serve()
    for headers in ({"Host": "a.example"}, {"Origin": "http://a.example"}, {"Origin": "null"}, {"Host": "["}):
        assert client.post("/predict", files=scan, headers=headers).status_code == 403
    for host in ("localhost:80", "[::1]:80"):
        assert client.post(
            "/predict", files=scan, headers={"Host": host, "Origin": f"http://{host}"}
        ).is_success


def test_token_is_required_when_set(serve, scan):
    client = serve(token="secret")
    assert get_status_before_body_ends(client, "Content-Length: 1000") == 401
    for authorization, status in ((b"Bearer secre", 401), (b"Bearer \xe9", 401), (b"Bearer secret", 200)):
        headers = {"Authorization": authorization, "Host": "proxy.example"}
        assert client.post("/predict", files=scan, headers=headers).status_code == status


def test_non_loopback_host_without_a_token_opens_no_port(cli, trained, monkeypatch):
    monkeypatch.setenv("FUSEKIT_TOKEN", " ")
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("a port was opened"))
    for host in ("0.0.0.0", "::"):
        result = cli("serve", trained, "--host", host)
        assert result.exit_code == 2 and "FUSEKIT_TOKEN" in result.stderr


def test_port_in_use_and_missing_dependency_are_reported(cli, trained, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "another --host or --port" in cli("serve", trained, "--port", listener.getsockname()[1]).stderr
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install fastapi uvicorn" in cli("serve", trained).stderr


def test_openapi_describes_the_request_and_every_response_key(serve, scan):
    client = serve()
    openapi = client.get("/openapi.json").json()
    form = openapi["paths"]["/predict"]["post"]["requestBody"]["content"]["multipart/form-data"]
    assert form["schema"]["required"] == ["file"]
    [prediction] = client.post("/predict?min_confidence=1", files=scan).json()
    assert prediction.keys() <= openapi["components"]["schemas"]["Answer"]["properties"].keys()
    assert client.get("/docs").status_code == client.get("/redoc").status_code == 404


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_command_serves_until_interrupted(trained, scan):
    command = [sys.executable, "-m", "fusekit", "serve", trained, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            announcement = next(line for line in process.stderr if line.startswith("Serving"))
            [url] = [word for word in announcement.split() if word.startswith("http://127.0.0.1:")]
            [prediction] = httpx.post(f"{url}/predict", files=scan, timeout=60, trust_env=False).json()
            process.send_signal(signal.SIGINT)
            rest = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert prediction["label"] == "letter"
    assert "Traceback" not in rest


def test_upload_name_selects_a_suffix_only_decoder():
    [record] = build_dataset([("scan.custom", b"content")]).records
    assert record.inputs["image"].suffix == ".custom"
