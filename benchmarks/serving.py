"""`fusekit serve` against bulk `fusekit predict`: throughput, latency, memory, and health under load."""

import http.client
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle, islice
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.harness import format_median_range, train_timed

BOUNDARY = "fusekit-benchmark-boundary"
CLIENTS = 8
ROUNDS, WARM_UP, SEQUENTIAL_REQUESTS = 3, 40, 40
PDF_PAGES = 6


def _encode_body(files: dict[str, bytes]) -> bytes:
    """Encode `files` as multipart data in advance, since the clients share the server's cores."""
    head = '--{}\r\nContent-Disposition: form-data; name="file"; filename="{}"\r\n\r\n'
    parts = (head.format(BOUNDARY, name).encode() + content + b"\r\n" for name, content in files.items())
    return b"".join(parts) + f"--{BOUNDARY}--\r\n".encode()


def _time_request(connection: http.client.HTTPConnection, body: bytes | None) -> float:
    """Return the seconds of one /predict request, or of one /health request if `body` is `None`."""
    start = time.perf_counter()
    if body is None:
        connection.request("GET", "/health")
    else:
        headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
        connection.request("POST", "/predict", body, headers)
    response = connection.getresponse()
    content = response.read()
    if response.status != 200:
        raise RuntimeError(f"{response.status}: {content!r}")
    return time.perf_counter() - start


def _time_requests(port: int, bodies: Sequence[bytes | None]) -> list[float]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        return [_time_request(connection, body) for body in bodies]


def _measure_throughput(port: int, bodies: Sequence[bytes], count: int) -> float:
    """Return requests per second for `count` requests from `CLIENTS` concurrent clients."""
    requests = list(islice(cycle(bodies), count))
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(
            pool.map(_time_requests, [port] * CLIENTS, [requests[index::CLIENTS] for index in range(CLIENTS)])
        )
    return count / (time.perf_counter() - start)


@contextmanager
def _start_cli(*arguments: object, **pipes: int) -> Iterator[subprocess.Popen]:
    """Start a fusekit command with an empty cache, since training cached these pages."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "fusekit", *map(str, arguments)]
        environment = os.environ | {"FUSEKIT_CACHE_DIR": cache, "FUSEKIT_TOKEN": ""}
        with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
            yield process


def _measure_bulk_throughput(run_directory: Path, directory: Path) -> float:
    """Return pages per second of `fusekit predict`, excluding start-up and the first `WARM_UP` pages."""
    with _start_cli(
        "predict", run_directory, directory, "--format", "jsonl", stdout=subprocess.PIPE
    ) as process:
        times = [time.perf_counter() for _ in process.stdout][WARM_UP:]
    if process.returncode:
        raise RuntimeError("bulk prediction failed")
    return (len(times) - 1) / (times[-1] - times[0])


@contextmanager
def _start_server(run_directory: Path) -> Iterator[tuple[int, psutil.Process]]:
    with _start_cli("serve", run_directory, "--port", 0, stderr=subprocess.PIPE) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            yield int(line.rpartition(":")[2].split()[0]), psutil.Process(process.pid)
        finally:
            process.terminate()


def _time_health_during_pdf(port: int, scans: Sequence[Path]) -> tuple[float, list[float]]:
    """Return the seconds to predict a scanned PDF, and those of each concurrent health check."""
    first, *rest = (Image.open(path).convert("L") for path in scans[-PDF_PAGES:])
    first.save(pdf := io.BytesIO(), "PDF", save_all=True, append_images=rest, resolution=100)
    with ThreadPoolExecutor(1) as pool:
        pdf_request, checks = (
            pool.submit(_time_requests, port, [_encode_body({"slow.pdf": pdf.getvalue()})]),
            [],
        )
        while not pdf_request.done():
            checks += _time_requests(port, [None])
            time.sleep(0.02)
    return pdf_request.result()[0], checks


def run_benchmark(data: Path) -> dict[str, object]:
    return {
        f"{config_name}: {name}": result
        for config_name in ("recommended", "fast")
        for name, result in _measure_serving(
            train_timed(data, config_name)[0], data / "rvl5" / "test"
        ).items()
    }


def _measure_serving(run_directory: Path, directory: Path) -> dict[str, object]:
    scans = sorted(directory.glob("*/*.png"))
    bodies = [
        _encode_body({p.name: p.read_bytes() for p in (scan, scan.with_suffix(".txt"))}) for scan in scans
    ]
    with _start_server(run_directory) as (port, process):
        _measure_throughput(port, bodies, WARM_UP)
        initial_rss = process.memory_info().rss
        rounds = [
            (
                _measure_bulk_throughput(run_directory, directory),
                _measure_throughput(port, bodies[WARM_UP:], len(bodies) - WARM_UP),
            )
            for _ in range(ROUNDS)
        ]
        final_rss = process.memory_info().rss
        latencies = _time_requests(port, bodies[:: max(1, len(bodies) // SEQUENTIAL_REQUESTS)])
        pdf, checks = _time_health_during_pdf(port, scans)
    return {
        "Bulk predict, texts supplied (pages/s)": format_median_range(bulk for bulk, _ in rounds),
        f"Server, {CLIENTS} clients (pages/s)": format_median_range(served for _, served in rounds),
        "Server against bulk (%)": format_median_range(100 * served / bulk for bulk, served in rounds),
        "One request alone, median (ms)": 1000 * statistics.median(latencies),
        f"Server memory after {WARM_UP} requests (MB)": initial_rss / 1e6,
        "Server memory after the rounds (MB)": final_rss / 1e6,
        f"A {PDF_PAGES}-page PDF through OCR (s)": pdf,
        "/health during that PDF, median (ms)": 1000 * statistics.median(checks),
        "/health during that PDF, slowest (ms)": 1000 * max(checks),
    }
