"""A log that grows in a bucket."""

import io

import pytest

from abreast.cli import main
from abreast.storage import mirror
from abreast.storage.mirror import Mirror, complete_uploads, download
from abreast.storage.paths import as_location
from tests.callbacks.records import fit, play
from tests.storage.helpers import contents, files_in, logged
from tests.support.processes import wait_for


@pytest.fixture(autouse=True)
def no_time_for_the_whole_file(monkeypatch):
    monkeypatch.setattr(mirror, "BYTES_PER_SECOND", 0)


def in_bucket(path):
    try:
        download(path, file := io.BytesIO())
    except FileNotFoundError:
        return b""
    return file.getvalue()


def append(log, data):
    with log.path.open("ab") as file:
        file.write(data)
    mirror.upload_now()
    wait_for(lambda: log._sent == log.path.stat().st_size and in_bucket(log._target) == log.path.read_bytes())


def kill(log):
    log._upload = lambda whole: None
    log.close()


def test_only_new_bytes_are_uploaded_and_they_outlive_a_kill(bucket):
    log = Mirror(as_location(bucket) / "log")
    for line in (b"first\n", b"second\n", b"third\n"):
        append(log, line)
    kill(log)
    assert [contents(bucket, name) for name in files_in(bucket)] == [b"second\n", b"third\n", b"first\n"]
    complete_uploads(as_location(bucket))
    assert files_in(bucket) == ["log"] and contents(bucket, "log") == b"first\nsecond\nthird\n"


def test_the_parts_of_a_file_are_not_added_to_what_has_replaced_it(url, monkeypatch):
    monkeypatch.setattr(mirror, "remove_folder", lambda folder: None)  # as if the job were killed before that
    log = Mirror(as_location(url) / "log")
    append(log, b"aa\n")
    append(log, b"bb\n")
    with log.rewriting():
        log.path.write_bytes(b"cc\n")
    log.close()
    assert len(files_in(url)) == 2 and in_bucket(as_location(url) / "log") == b"cc\n"


def test_a_report_and_a_resume_read_the_parts(bucket, tmp_path, capsys):
    play(fit(0, 9, run_dir=tmp_path, end=False), run_dir=tmp_path)
    log = Mirror(as_location(bucket) / "log.jsonl")
    for line in (tmp_path / "log.jsonl").read_bytes().splitlines(keepends=True):
        append(log, line)
    kill(log)
    assert main(["report", bucket]) == 0 and b"val_loss" in contents(bucket, "report.html")
    play(fit(6, 12, run_dir=bucket), run_dir=bucket)
    assert [record["step"] for record in logged(bucket, "step")] == [*range(1, 13)]
    play(fit(0, 2, run_dir=bucket), run_dir=bucket)
    assert files_in(bucket) == ["log.jsonl", "log.jsonl.1", "report.html"] and len(logged(bucket, "step")) == 2
