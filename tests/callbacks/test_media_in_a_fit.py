"""Images and texts, from a callback to the loggers and the run's folder."""

import os
import signal
import threading

import fsspec
import pytest
import torch

from abreast.callbacks import Callback, CSVLogger, JSONLinesLogger
from abreast.callbacks.logger_group import LoggerGroup
from abreast.errors import AbreastWarning, SetupError
from abreast.launcher import attempt
from tests.callbacks import records
from tests.callbacks.records import Keeper, picture, pixels, play, read_log, record
from tests.reference import make_loader, make_model
from tests.support.training import fit


class Painter(Callback):
    def on_step_end(self, run):
        shade = run.step + 100 * run.world.rank
        run.log_image("../shade", torch.full((2, 3), shade, dtype=torch.uint8, device=run.world.device))
        run.log_text("=shade", str(shade))


def shades(folder):
    """The shade of each picture that the log names, by step. No other picture may be there."""
    found = read_log(folder / "log.jsonl", "image")
    assert {folder / each["file"] for each in found} == set(folder.glob("images/*"))
    assert not any("png" in each for each in found)
    return [(each["step"], pixels((folder / each["file"]).read_bytes())[0, 0]) for each in found]


def test_rank_0s_pictures_reach_the_caller_once_although_it_is_killed(tmp_path):
    class Killer(Callback):
        def on_step_start(self, run):
            if run.step == 3 and run.world.is_main and not attempt():
                os.kill(os.getpid(), signal.SIGKILL)

    keeper = Keeper()
    callbacks = [Painter(), Killer(), keeper, CSVLogger()]
    with pytest.warns(AbreastWarning, match="rank 0 was killed"):
        fit(make_model(), layout=(2, None), steps=5, restarts=1, run_dir=tmp_path, callbacks=callbacks)
    assert [each["restarted"] for each in keeper.of("start")] == [False, True]
    expected = [(step, step) for step in range(1, 6)]
    assert shades(tmp_path) == [(each["step"], pixels(each["png"])[0, 0]) for each in keeper.of("image")] == expected
    assert [(each["step"], int(each["text"])) for each in read_log(tmp_path / "log.jsonl", "text")] == expected
    assert [each["step"] for each in read_log(tmp_path / "log.jsonl", "step")] == [1, 2, 3, 4, 5]
    assert "shade" not in (tmp_path / "metrics.csv").read_text()


@pytest.mark.parametrize("in_store", [False, True])
def test_a_resume_replaces_the_pictures_of_the_steps_that_it_does_again(tmp_path, in_store):
    run_dir = f"memory://{tmp_path.name}" if in_store else tmp_path / "run"
    play([records.start(run_dir=run_dir), picture(1), picture(2), picture(3), picture(4)], run_dir=run_dir)
    play([records.start(2, run_dir=run_dir), picture(3, shade=30)], run_dir=run_dir)
    if in_store:
        fsspec.filesystem("memory").get(run_dir, str(tmp_path / "run"), recursive=True)
    assert shades(tmp_path / "run") == [(1, 1), (2, 2), (3, 30)]


def test_a_resume_deletes_no_other_file_that_an_edited_log_names(tmp_path):
    (other := tmp_path / "other.png").touch()
    edited = [record("image", 3, file=name) for name in ("../other.png", "images/../../other.png", str(other), 5)]
    play([records.start(run_dir=tmp_path / "run"), picture(1), *edited], run_dir=tmp_path / "run")
    play([records.start(2, run_dir=tmp_path / "run")], run_dir=tmp_path / "run")
    assert other.exists() and shades(tmp_path / "run") == [(1, 1)]


def test_logging_does_not_wait_for_a_store_and_pictures_outlast_its_absence(tmp_path, monkeypatch):
    store, run_dir = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    opened, logged, failures = type(store)._open, threading.Event(), [ConnectionError("away")]

    def slow_and_then_away(self, path, *arguments, **options):
        if path.endswith(".png") and failures:
            assert logged.wait(60)
            raise failures.pop()
        return opened(self, path, *arguments, **options)

    monkeypatch.setattr(type(store), "_open", slow_and_then_away)
    group = LoggerGroup([], run_dir=run_dir, progress=False)
    group.deliver([records.start(run_dir=run_dir), picture(1), picture(2)])
    logged.set()
    group.close()
    store.get(run_dir, str(tmp_path / "run"), recursive=True)
    assert not failures and shades(tmp_path / "run") == [(1, 1), (2, 2)]


def test_a_picture_that_cannot_be_written_warns_once_and_the_log_goes_on(tmp_path):
    (tmp_path / "images").touch()
    with pytest.warns(AbreastWarning, match="could not be saved") as caught:
        play([records.start(), picture(1), picture(2), record("end", 2)], JSONLinesLogger(tmp_path / "own.jsonl"))
    assert len(caught) == 1
    assert [each.get("file", "-") for each in read_log(tmp_path / "own.jsonl")] == ["-", None, None, "-"]


def test_a_name_that_is_used_again_in_one_step_is_numbered():
    keeper, names = Keeper(), [(1, "a"), (1, "a/2"), (1, "a"), (1, "a"), (2, "a")]
    play([records.start(), picture(1, "a"), *(record("text", step, name=n, text="") for step, n in names)], keeper)
    assert [each["name"] for each in keeper.records[1:]] == ["a", "a", "a/2", "a/3", "a/4", "a"]


def test_what_no_logger_would_get_is_not_dropped_silently(tmp_path):
    class Early(Callback):
        def setup(self, run, stage):
            run.log_text("a", "b")

    class Afterwards(Callback):
        def teardown(self, run, stage):
            run.log_text("a", stage)

    with pytest.raises(SetupError, match="on_fit_start"):
        fit(make_model(), callbacks=[Early(), Keeper()])
    with pytest.warns(AbreastWarning, match="run_dir") as caught:
        fit(make_model(), steps=2, callbacks=[Painter(), CSVLogger(tmp_path / "a.csv")], progress=True)
    assert len(caught) == 1
    trainer = fit(make_model(), steps=1, callbacks=[Afterwards(), keeper := Keeper()])
    with pytest.warns(AbreastWarning, match="needs a `fit`"):
        trainer.evaluate(make_loader())
    assert [each["text"] for each in keeper.of("text")] == ["fit"]
