"""Hyperparameters, images and texts in the report."""

import base64
import hashlib
import json
import os
import re

import numpy as np
import pytest

from abreast.cli import main
from abreast.media import image_fields
from abreast.report import media
from tests.callbacks.records import picture, pixels, play, read_log, record, start
from tests.report.pages import Page, report, write


def settings(step=0, **params):
    return record("hyperparameters", step, params=params)


def rows(page):
    """Each row of the tables of hyperparameters: whether it is marked, and the words of its cells."""
    tables = "".join(re.findall(r'<table class="settings">.*?</table>', page.source))
    return [("<mark>" in row, *Page(row).words) for row in re.findall("<tr.*?</tr>", tables)]


def shown(page):
    return [pixels(address.partition(",")[2]) for address in page.all("img", "src")]


def test_hyperparameters_stand_side_by_side_with_the_differences_first(tmp_path):
    write(
        tmp_path / "a",
        [start(), settings(same=1, lr=0.1, kind=1, flag=1, only="a", later=2), start(5), settings(5, same=1, later=3)],
    )
    write(tmp_path / "none", [start()])
    write(tmp_path / "b", [start(), settings(same=1.0, lr=0.10000001, kind="1", flag=True), settings(later=2)])
    assert main(["report", *(str(tmp_path / name) for name in ("a", "none", "b")), "-o", str(tmp_path)]) == 0
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert "5 of 6 differ" in page.words
    assert rows(page) == [
        (False, "name", "a", "b"),
        (True, "lr", "0.1", "0.10000001"),
        (True, "kind", "1", "'1'"),
        (True, "flag", "1", "True"),
        (True, "only", "a", "not set"),
        (True, "later", "2", "from step 5: 3", "2"),
        (False, "same", "1", "1.0"),
    ]


def test_images_and_texts_are_shown_from_the_first_step_to_the_last(tmp_path):
    records = [start()]
    for step in range(1, 51):
        records += [picture(step), record("text", step, name="words", text=f"{step}\x1b\n" + "x" * 5000)]
    page = report(write(tmp_path, [*records, start(50), picture(50, shade=99)]))
    steps = [1, 8, 15, 22, 29, 36, 43, 50]
    assert [image[0, 0] for image in shown(page)] == [*steps[:-1], 99]
    assert (
        re.findall(r"( checked)?>(\d+)</label>", page.source) == [(" checked" * (n == 50), str(n)) for n in steps] * 2
    )
    assert re.findall(r"<pre>\n(\d+)\\x1b\nx", page.source) == [*map(str, steps)]
    assert {"8 of 50 steps", "More characters in the log: 1,004."} <= set(page.words)


def test_logs_that_were_joined_by_hand_show_only_what_the_resume_kept(tmp_path):
    first = write(tmp_path / "a", [start(), settings(lr=1), picture(1), picture(3), picture(3, "gone")]) / "log.jsonl"
    with first.open("a") as log:
        log.write(json.dumps(start(2, format=1)) + "\n")
    page = report(tmp_path / "a")
    assert [image[0, 0] for image in shown(page)] == [1] and "gone" not in page.words
    assert rows(page)[1:] == [(False, "lr", "1")]


def test_pictures_come_from_a_store_too(tmp_path):
    run_dir = f"memory://{tmp_path.name}"
    stretched = record("image", 2, **image_fields("b", np.array([[-2, 3, np.nan]])))
    play([start(run_dir=run_dir), picture(1), stretched], run_dir=run_dir)
    assert main(["report", run_dir, "-o", str(tmp_path)]) == 0
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert [image[0].tolist() for image in shown(page)] == [[1, 1, 1], [0, 255, 0]]
    assert "black is -2 and white is 3" in page.source and "1 not finite" in page.source


def test_large_and_many_pictures_are_reduced_to_fit_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(media, "ALL_PICTURES_BYTES", 72_000)
    noise = image_fields("a", np.random.default_rng(0).uniform(0.4, 0.6, (100, 200, 3)))
    page = report(write(tmp_path, [start(), *(record("image", 1, **noise) for _ in range(30))]))
    assert sum(len(base64.b64decode(address.partition(",")[2])) for address in page.all("img", "src")) <= 72_000
    assert len(shown(page)) == 24 and "More names of images in the log: 6." in page.words
    assert shown(page)[0].mean() == pytest.approx(127.5, abs=2) and shown(page)[0].shape[1] > 50


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs links and pipes")
def test_an_edited_log_or_picture_puts_no_markup_and_no_other_file_in_the_page(tmp_path):
    other = write(tmp_path / "other", [start(), picture(1, shade=77)])
    (theirs,) = read_log(other / "log.jsonl", "image")
    secret, folder = other / theirs["file"], write(tmp_path / "run", [start(), picture(1)])

    def planted(label, data):
        name = f"images/{label}-00000001-{hashlib.sha256(data).hexdigest()[:16]}.png"
        (folder / name).write_bytes(data)
        return name

    link, pipe, changed = (planted(label, secret.read_bytes()) for label in ("link", "pipe", "changed"))
    (folder / link).unlink()
    (folder / link).symlink_to(secret)
    (folder / pipe).unlink()
    os.mkfifo(folder / pipe)
    (folder / changed).write_bytes(secret.read_bytes() + b" ")
    cases = {
        str(secret): "not one of the run's pictures",
        f"../other/{theirs['file']}": "not one of the run's pictures",
        '"><script>': "not one of the run's pictures",
        link: "leads out of the run's folder",
        pipe: "is missing",
        theirs["file"]: "is missing",
        changed: "is damaged",
        planted("svg", b"<svg><script>x</script></svg>"): "not a PNG file",
        planted("cut", secret.read_bytes()[:45]): "not a PNG file",
        None: "was not saved",
    }
    edited = [{**theirs, "name": f"<script>{index}", "file": file} for index, file in enumerate(cases)]
    edited += [{**theirs, "black": "<script>"}, settings(**{"<script>": {"<script>": ["<script>"]}})]
    with (folder / "log.jsonl").open("a") as log:
        log.writelines(json.dumps(one) + "\n" for one in edited)
    page = report(folder)
    assert [image[0, 0] for image in shown(page)] == [1] and "<script" not in page.source
    notes = [Page(note).words[0] for note in re.findall('<p class="note warn">.*?</p>', page.source)]
    assert [expected in note for expected, note in zip(cases.values(), notes, strict=True)] == [True] * len(cases)


def test_a_folder_of_pictures_that_is_a_link_is_not_followed(tmp_path):
    folder = write(tmp_path / "run", [start(), picture(1)])
    (folder / "images").rename(tmp_path / "elsewhere")
    (folder / "images").symlink_to(tmp_path / "elsewhere")
    assert not shown(report(folder))
