import csv
import math

import numpy
import pytest

from abreast.callbacks import CSVLogger, JSONLinesLogger
from tests.callbacks.records import fit, play, read_log, record, start

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")


def read_table(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, strict=True))


def logged(logger, path):
    if logger is CSVLogger:
        return [(row["kind"], int(row["step"]), float(row["loss"])) for row in read_table(path)]
    return expected(read_log(path))


def expected(records):
    return [(one["kind"], one["step"], one["values"]["loss"]) for one in records if "values" in one]


both = pytest.mark.parametrize("logger", [JSONLinesLogger, CSVLogger])


@both
@pytest.mark.parametrize("restart", [False, True])
def test_no_step_is_logged_twice_wherever_the_run_goes_on_from(tmp_path, logger, restart):
    for step in range(10):
        path = tmp_path / "é x" / str(step)
        if restart:
            play(fit(0, 9, end=False) + fit(step, 12), logger(path))
        else:
            play(fit(0, 9, end=False), logger(path))
            play(fit(step, 12), logger(path))
        assert logged(logger, path) == expected(fit(0, 12))


@both
def test_a_kill_at_any_byte_after_the_checkpoint_leaves_no_trace(tmp_path, logger):
    play(fit(0, 10, end=False), logger(tmp_path / "saved"))
    play(fit(0, 12, end=False), logger(tmp_path / "further"))
    saved, further = (tmp_path / "saved").read_bytes(), (tmp_path / "further").read_bytes()
    for tail in [further[:length] for length in range(len(saved), len(further))] + [saved + b"\0" * 99]:
        (tmp_path / "log").write_bytes(tail)
        play(fit(10, 12), logger(tmp_path / "log"))
        assert logged(logger, tmp_path / "log") == expected(fit(0, 12))


@both
def test_the_row_of_an_epoch_that_the_checkpoint_had_not_finished_comes_once(tmp_path, logger):
    records = fit(0, 4, end=False)
    play([*records, record("event", 4, name="checkpoint", message="")], logger(tmp_path / "log"))
    play([start(4, epoch=0), records[-1]], logger(tmp_path / "log"))
    assert logged(logger, tmp_path / "log") == expected(records)


@both
def test_a_file_saved_by_windows_is_continued(tmp_path, logger):
    path = tmp_path / "log"
    play(fit(0, 6), logger(path))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    play(fit(5, 8), logger(path))
    assert logged(logger, path) == expected(fit(0, 8))


@both
@pytest.mark.parametrize("step", [0, 3])
def test_somebody_elses_file_is_set_aside_whole(tmp_path, logger, step):
    path = tmp_path / "log"
    path.write_text("kind;step\nnotes;1\n")
    (tmp_path / "log.1").write_text("older")
    play(fit(step, 5), logger(path))
    assert logged(logger, path) == expected(fit(step, 5))
    assert [(tmp_path / name).read_text() for name in ("log.1", "log.2")] == ["older", "kind;step\nnotes;1\n"]


def test_every_line_is_strict_json_and_the_first_gives_the_format(tmp_path):
    values = {"a": math.nan, "b": -math.inf, "naïve\n\ud800": 1.5}
    play([start(), record("mine", 1, values=values, array=numpy.array([1, math.inf]))], JSONLinesLogger(tmp_path / "l"))
    first, second = read_log(tmp_path / "l")
    assert first["format"] == 1
    assert second["values"] == {"a": "NaN", "b": "-Infinity", "naïve\n\ud800": 1.5} and second["array"] == [
        1,
        "Infinity",
    ]


def test_pandas_reads_both_files_with_columns_that_came_late(tmp_path):
    pandas = pytest.importorskip("pandas")
    play(fit(0, 3, run_dir=tmp_path), CSVLogger(), run_dir=tmp_path)
    play(fit(3, 8, run_dir=tmp_path), CSVLogger(), run_dir=tmp_path)
    table = pandas.read_csv(tmp_path / "metrics.csv")
    assert list(table.columns) == ["kind", "step", "epoch", "time", "loss", "lr", "val_loss"]
    assert table.dropna(subset="val_loss")[["step", "val_loss"]].values.tolist() == [[4, 0.5], [8, 0.25]]
    lines = pandas.read_json(tmp_path / "log.jsonl", lines=True).query("kind == 'step'")
    assert [values["loss"] for values in lines["values"]] == pytest.approx([1 / step for step in range(1, 9)])


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "+a", "-b", "@c", " =d", "\t=e", 'a,"b"', "two\nlines", "time", "größe"]
    row = record("step", 1, values=dict.fromkeys(names, -1.0))
    play([start(), row], CSVLogger(tmp_path / "t"))
    play([start(1), {**row, "step": 2}, record("=kind", 2, values={"note": "=2+2"})], CSVLogger(tmp_path / "t"))
    first, second, third = read_table(tmp_path / "t")
    safe = ["'=1+1", "'+a", "'-b", "'@c", "' =d", "\\t=e", 'a,"b"', "two\\nlines", "time (logged)", "größe"]
    assert list(first)[4:] == [*safe, "'=kind/note"]
    assert all(first[name] == second[name] == "-1.0" for name in safe)
    assert (third["kind"], third["'=kind/note"]) == ("'=kind", "'=2+2")
