import re
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest

import fusekit
from benchmarks.watching import run_soak_test
from fusekit.apps.sort import open_files, sorter, watcher
from tests.apps.sort.directories import read_tree, write_scan
from tests.factories import make_page


@pytest.fixture
def start_watcher(trained, classifier, tmp_path, monkeypatch):
    """Return a context manager that runs a watcher thread with short delays, and yields its filings."""
    for name, value in {"DEBOUNCE_SECONDS": 0.1, "TICK_MILLISECONDS": 20, "POLL_MILLISECONDS": 20}.items():
        monkeypatch.setattr(watcher, name, value)
    monkeypatch.setattr(watcher, "OUTAGE_BACKOFF_SECONDS", (0.05, 0.05))
    monkeypatch.setattr(watcher, "BAD_FILE_BACKOFF_SECONDS", (0.05, 0.05))
    monkeypatch.setattr(watcher, "RESCAN_SECONDS", 1000)
    monkeypatch.setattr(watcher, "load", lambda run: classifier if run == trained else fusekit.load(run))
    (tmp_path / "inbox").mkdir(exist_ok=True)

    @contextmanager
    def run_watcher(run=trained, to=tmp_path / "out", **options):
        filings, stop = [], threading.Event()
        options = {"min_confidence": 0, "on_filing": filings.append, "stop": stop} | options
        thread = threading.Thread(target=fusekit.watch, args=(run, tmp_path / "inbox", to), kwargs=options)
        thread.start()
        try:
            wait_until((to / fusekit.SORT_LOG).exists)
            yield filings
            assert thread.is_alive()
        finally:
            stop.set()
            thread.join()

    return run_watcher


@pytest.fixture
def deliver_scan(tmp_path):
    """Return a function that moves a scan and its sidecar into the inbox atomically."""

    def write_atomically(label, seed=0):
        write_scan(tmp_path / "scanner" / f"{label}{seed}.png", label, seed)
        (tmp_path / "scanner").rename(tmp_path / "inbox" / f"{label}{seed}")

    return write_atomically


@pytest.fixture
def count_messages(caplog):
    return lambda substring: sum(substring in message for message in caplog.messages)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("is_remote", [False, True])
def test_new_files_are_filed_and_unreadable_file_is_reported_once(
    start_watcher, deliver_scan, tmp_path, out, monkeypatch, is_remote
):
    if is_remote:
        monkeypatch.setattr(open_files, "REMOTE_FILE_SYSTEMS", ("",))
        monkeypatch.setattr(open_files, "_list_files_open_for_writing", set)
    (bad := tmp_path / "inbox/bad.png").write_bytes(b"not a picture")
    with start_watcher(move=True) as filings:
        for count, label in enumerate(["letter", "invoice"], 2):
            deliver_scan(label)
            wait_until(lambda count=count: len(filings) >= count)
        assert [filing.label or filing.path for filing in filings] == [str(bad), "letter", "invoice"]
    assert list(read_tree(tmp_path / "inbox")) == ["bad.png"] and len(read_tree(out)) == 4


def test_idle_inbox_is_not_listed(start_watcher, deliver_scan, monkeypatch):
    listing_ticks, ticks = [], []
    list_pending, get_identity = sorter.Sorter.list_pending, watcher._get_directory_identity
    monkeypatch.setattr(
        sorter.Sorter, "list_pending", lambda *args: listing_ticks.append(len(ticks)) or list_pending(*args)
    )
    monkeypatch.setattr(
        watcher,
        "_get_directory_identity",
        lambda directory: ticks.append(directory) or get_identity(directory),
    )
    deliver_scan("letter")
    with start_watcher() as filings:
        wait_until(lambda: filings)
        filing_tick = len(ticks)
        wait_until(lambda: len(ticks) > filing_tick + 5)
    assert max(listing_ticks) <= filing_tick


@pytest.mark.parametrize("appends", [True, False])
def test_writer_that_closes_file_between_pages_loses_no_data(start_watcher, tmp_path, out, appends):
    scan, pages = tmp_path / "inbox/scan.pdf", [make_page("letter", seed) for seed in range(3)]
    with start_watcher(move=True, hold=1000) as filings:
        for count in (1, 2, 3):
            scan.with_suffix(".txt").write_text("".join(f"{text}\f" for _, text in pages[:count]))
            if appends:
                pages[count - 1][0].save(scan, append=count > 1)
            else:
                pages[0][0].save(scan, save_all=True, append_images=[page for page, _ in pages[1:count]])
            wait_until(lambda count=count: any(filing.pages == count for filing in filings))
    expected = {f"letter/{name}": content for name, content in read_tree(scan.parent).items()}
    with start_watcher(move=True, hold=0.2):
        wait_until(lambda: not any(scan.parent.iterdir()))
    assert read_tree(out) == expected and len(expected) == 2


def test_watcher_resumes_after_missing_directory_is_restored(
    start_watcher, deliver_scan, count_messages, tmp_path, out
):
    with start_watcher(move=True) as filings:
        out.rename(tmp_path / "away")
        out.mkdir()  # As an unmounted share leaves its mount point.
        deliver_scan("letter")
        wait_until(lambda: count_messages("its log is missing"))
        assert not list(out.iterdir())
        (tmp_path / "away").replace(out)
        wait_until(lambda: filings and not read_tree(tmp_path / "inbox"))
        shutil.rmtree(tmp_path / "inbox")
        wait_until(lambda: count_messages("No such file"))
        (tmp_path / "inbox").mkdir()
        deliver_scan("report")
        wait_until(lambda: len(filings) == 2)
    assert [filing.to for filing in filings] == ["letter/letter0.png", "report/report0.png"]
    assert count_messages("Waiting") == 2


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, check=False, capture_output=True).returncode:
        pytest.skip("this account cannot mount a file system")
    yield disk
    subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize("is_quota", [False, True])
def test_watcher_resumes_after_disk_space_is_freed(
    start_watcher, deliver_scan, count_messages, small_disk, tmp_path, monkeypatch, is_quota
):
    if is_quota:  # Under a quota, free space is reported, and only writing fails.
        monkeypatch.setattr(sorter.DocumentStore, "check_free_space", lambda self, size: None)
    with start_watcher(to=small_disk / "out", move=True) as filings:
        (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 4096))
        deliver_scan("letter")
        deliver_scan("report")
        before = sorted(read_tree(tmp_path / "inbox").values())
        wait_until(lambda: count_messages("No space left"))
        (small_disk / "filler").unlink()
        wait_until(lambda: len(filings) == 2)
    assert sorted(read_tree(small_disk / "out").values()) == before
    assert count_messages("Waiting") == 1 and not read_tree(tmp_path / "inbox")


def test_retrained_run_is_reloaded_and_corrupt_run_is_ignored(
    start_watcher, deliver_scan, count_messages, trained, tmp_path
):
    run = shutil.copytree(trained, tmp_path / "run")
    manifest = (run / "run.json").read_text()
    with start_watcher(run, min_confidence=None) as filings:
        (run / "run.json").write_text("{")
        deliver_scan("letter")
        wait_until(lambda: filings)
        (run / "new").write_text(re.sub(r'"threshold": [\d.]+', '"threshold": 1.0', manifest))
        (run / "new").replace(run / "run.json")
        deliver_scan("letter", 1)
        wait_until(lambda: len(filings) == 2)
    assert filings[0].reason != filings[1].reason == "confidence below 1"
    assert filings[1].guess == "letter" and count_messages("cannot be loaded") == 1


def test_killed_watcher_loses_and_duplicates_no_file(trained, tmp_path):
    results = run_soak_test(trained, tmp_path, files=30, kills=1)
    assert (results["lost"], results["doubled"], results["left in the inbox"]) == (0, 0, 0)
    assert results["exit code at SIGTERM"] == 0


def test_copy_removed_during_hold_is_not_filed_again(start_watcher, tmp_path, out):
    write_scan(scan := tmp_path / "inbox/scan.tif", "letter")
    content = scan.read_bytes()
    with start_watcher(move=True, hold=1000) as filings:
        wait_until(lambda: filings)
    shutil.rmtree(out / "letter")
    with start_watcher(move=True, hold=0.3) as filings:
        wait_until(lambda: not any(scan.parent.iterdir()))
        assert not filings
        assert [path.read_bytes() for path in out.rglob("*.tif")] == [content]
        write_scan(scan, "letter")  # A new scan with the same content is filed.
        wait_until(lambda: filings)


def test_sidecar_written_before_scan_is_delayed(start_watcher, tmp_path, out):
    page, text = make_page("letter", 0)
    (tmp_path / "inbox/scan.txt").write_text(text)
    with start_watcher(move=True, hold=1000) as filings:
        time.sleep(0.4)
        page.save(tmp_path / "inbox/scan.png")
        wait_until(lambda: filings)
    assert [filing.to for filing in filings] == ["letter/scan.png"]
    assert sorted(read_tree(out)) == ["letter/scan.png", "letter/scan.txt"]


@pytest.mark.parametrize("change", ["none", "grown", "name reused"])
def test_file_renamed_during_the_hold_is_filed_once(start_watcher, tmp_path, out, change):
    write_scan(scan := tmp_path / "inbox/scan.pdf", "letter")
    with start_watcher(move=True, hold=1000) as filings:
        wait_until(lambda: filings)
    if change == "grown":
        make_page("letter", 1)[0].save(scan, append=True)
        scan.with_suffix(".txt").write_text(make_page("letter", 0)[1] + "\fdear sir")
    for path in (scan, scan.with_suffix(".txt")):
        path.rename(path.with_stem("scan_0001"))
    if change == "name reused":
        write_scan(scan, "letter", 2)
    expected = sorted(path.read_bytes() for path in scan.parent.glob("*.pdf"))
    with start_watcher(move=True, hold=0.3):
        wait_until(lambda: not any(scan.parent.iterdir()))
    assert sorted(path.read_bytes() for path in out.glob("*/*.pdf")) == expected
    assert not list(out.glob(".fusekit-held/*"))


def test_file_deleted_during_hold_leaves_no_marker(start_watcher, tmp_path, out):
    write_scan(tmp_path / "inbox/post/scan.pdf", "letter")
    with start_watcher(move=True, hold=1000) as filings:
        wait_until(lambda: filings)
        shutil.rmtree(tmp_path / "inbox/post")
        wait_until(lambda: not list(out.glob(".fusekit-held/*")))
    assert set(read_tree(out)) == {"letter/scan.pdf", "letter/scan.txt"}
