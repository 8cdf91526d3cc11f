import json
import math
import re
from pathlib import Path

import numpy
import pytest

from abreast.callbacks.summary import summarise
from abreast.cli import main
from abreast.report.charts import POINTS, downsample
from abreast.report.reading import Curve, RunLog
from tests.callbacks.records import fit, record, start
from tests.callbacks.test_summary import rank
from tests.report.pages import Page, report, write


def matrix(name, labels, value=lambda row, column: 10 * row + column + 100):
    return {f"{name}/{a}/{b}": value(i, j) for i, a in enumerate(labels) for j, b in enumerate(labels)}


def full_run(word="plain"):
    values = {word: 1.0, f"f1/{word}": 0.5, **matrix(word, [word, "dog"])}
    return [
        *fit(0, 8, plan=word, end=False),
        record("grad_norm", 8, values={word: 2.0}),
        record(word, 8, values={word: 2.0}),
        record("text", 8, name=word, text=word),
        record("hyperparameters", 8, params={word: word}),
        record("event", 8, name=word, message=word),
        record("validation", 9, values=values),
        record("summary", 9, **{**summarise([rank(data=1, compute=3), rank(data=1, exchange=3)]), "advice": word}),
        record("end", 9, status=word),
    ]


def test_shows_curves_the_matrix_the_time_split_and_events(tmp_path):
    page = report(write(tmp_path, full_run()))
    assert {"loss", "loss per step", "lr per step"} <= set(page.all("svg", "aria-label"))
    assert "step 8: 0.25" in page.words
    cells = page.words.index("100")
    assert page.words[cells - 3 : cells + 5] == ["plain", "dog", "plain", "100", "101", "dog", "110", "111"]
    assert re.findall(r"width:([\d.]+)%\" title=\"(\w+)", page.source)[:2] == [("25.00", "data"), ("37.50", "compute")]
    assert {"events", "plain: 1", "Gradient norms (1)", "rank 1"} <= set(page.words)


def test_a_log_of_format_1_opens_for_ever(tmp_path):
    """The file is a real run's, with a skipped step and a resume. Never write it anew."""
    path = Path(__file__).with_name("format-1.jsonl")
    log = RunLog(path)
    assert (log.status, log.step, log.epochs, log.samples, log.damaged) == ("finished", 4, 2, 32, [])
    losses = list(log.curves["step"]["loss"].values)
    assert losses == pytest.approx([1.17376, math.nan, 1.12704, 1.26257], abs=1e-5, nan_ok=True)
    assert list(log.curves["history"]["val_loss"].steps) == [2, 3, 4]
    assert log.matrices["confusion"].rows == [[1, 6, 0], [0, 2, 2], [1, 2, 2]]
    assert [name for _, name, _ in log.events] == ["skip", "checkpoint", "resume", "checkpoint"]
    assert main(["report", str(path), "-o", str(tmp_path)]) == 0
    assert "Over 2 fits. The last one:" in Page((tmp_path / "report.html").read_text("utf-8")).words


def test_a_curve_is_drawn_where_its_axes_say(tmp_path):
    page = report(write(tmp_path, fit(0, 10, batches=99)))
    chart = re.search("<svg.*?</svg>", page.source)[0]
    heights = {float(label): float(y) for y, label in re.findall(r'y="([\d.]+)" dy[^>]*>([\d.]+)<', chart)}
    places = {int(label): float(x) for x, label in re.findall(r'x="([\d.]+)"[^>]*middle">(\d+)<', chart)}
    points = [tuple(map(float, point.split(","))) for point in page.all("polyline", "points")[0].split()]
    assert points[9][0] == places[10] and points[1][0] == places[2]
    assert points[0][1] == heights[1.0] < heights[0.2] == points[4][1]


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    word = "\"'><script>x<img src=y onerror=z>&amp;"
    page = report(write(tmp_path / word, full_run(word)))
    plain = report(write(tmp_path / "plain", full_run()))
    assert [(tag, list(found)) for tag, found in page.tags] == [(tag, list(found)) for tag, found in plain.tags]
    assert [text.replace(word, "plain") for text in page.words] == plain.words
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", plain.source)


def test_compares_runs_whose_folders_have_one_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = [write(tmp_path / "a" / "run", fit(0, 8)), write(tmp_path / "b" / "run", full_run())]
    assert main(["report", *map(str, runs), "a/run"]) == 0
    assert capsys.readouterr().out == "report.html\n"
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert {"2 runs compared", "a/run val_loss", "b/run val_loss"} <= set(page.words)


@pytest.mark.parametrize(
    "values",
    [[0.0], [math.nan] * 3, [1, math.inf, 2], [-1e308, 1e308] * 200, [5e-324, 1e308], [1e-320, 2e-320], [7, 7 + 1e-15]],
)
def test_any_numbers_can_be_drawn(tmp_path, values):
    steps = [record("step", n + 1, samples=1, values={"loss": value}) for n, value in enumerate(values)]
    row = record("validation", len(values), values=matrix("m", "ab", lambda *_: values[-1]))
    page = report(write(tmp_path, [start(), *steps, row]))
    (points,) = page.all("polyline", "points")
    assert all(0 <= float(place) <= 360 for place in points.replace(",", " ").split())
    assert ("not finite" in page.source) == (not all(map(math.isfinite, values)))


def test_thinning_a_million_steps_keeps_the_mean_and_every_spike():
    values = numpy.random.default_rng(0).random(POINTS * 7000)
    values[777_777] = 50
    _, means, lows, highs = downsample(Curve(numpy.arange(len(values)), values))
    stretches = values.reshape(POINTS, -1)
    numpy.testing.assert_allclose([means, lows, highs], [stretches.mean(1), stretches.min(1), stretches.max(1)])


def test_the_page_stays_small_whatever_the_run(tmp_path):
    records = fit(0, 20_000, batches=10, end=False)
    records += [record("event", 20_000, name="skip", message="x" * 1000)] * 2000
    records += [record("validation", 20_001, values=matrix("m", range(200)) | {f"f1/{n}": 0.5 for n in range(200)})]
    records[0]["format"] = 1
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    page = report(tmp_path)
    assert len(page.source) < 100_000
    assert {"More events in the log: 1,988.", "More curves in the log: 164."} <= set(page.words)
    assert "The most frequent mistakes among 200 classes." in page.words


def test_a_half_written_last_line_is_ignored_and_damage_before_it_is_named(tmp_path, capsys):
    log = write(tmp_path, fit(0, 6, batches=99, end=False)) / "log.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    lines[2:5] = ["\0\0\0\n", "[" * 100_000 + "\n", lines[4].replace('"step":4', '"step":"4"')]
    log.write_text("".join(lines)[:-20])
    assert list(RunLog(tmp_path).curves["step"]["loss"].steps) == [1, 5]
    assert "unfinished" in report(tmp_path).words
    assert "left out: 3, 4, 5 (3 in all)" in capsys.readouterr().err


def test_a_log_saved_by_windows_gives_the_same_page(tmp_path):
    log = write(tmp_path, full_run()) / "log.jsonl"
    before = report(tmp_path).source
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert report(tmp_path).source == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no log at"),
        (b"", "is empty"),
        (b"step,loss\n1,2\n", "is not the log of a run: line 1"),
        ("{}".encode("utf-16"), "is not UTF-8"),
        (json.dumps(start(format=2)).encode(), "has format 2"),
    ],
)
def test_what_is_no_log_is_refused_with_the_cause(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "log.jsonl").write_bytes(content)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "report.html").exists()


def test_never_writes_over_the_log_and_limits_the_runs(tmp_path, capsys):
    write(tmp_path, fit(0, 2))
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "log.jsonl")]) == 2
    assert RunLog(tmp_path).step == 2
    assert main(["report", *[str(tmp_path)] * 17]) == 2
    assert "at most 16 runs" in capsys.readouterr().err


def test_an_output_that_ends_in_a_slash_is_a_folder(tmp_path):
    assert main(["report", str(Path(__file__).with_name("format-1.jsonl")), "-o", f"{tmp_path}/new/"]) == 0
    assert (tmp_path / "new" / "report.html").is_file()
