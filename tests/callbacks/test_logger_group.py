import os

import pytest

from abreast.callbacks import CSVLogger, JSONLinesLogger
from abreast.callbacks.logger_group import LoggerGroup
from abreast.errors import AbreastWarning
from tests.callbacks.records import Keeper, fit, play, read_log


def test_is_idle_when_nobody_listens(tmp_path):
    assert not LoggerGroup([], run_dir=None, progress=False).active
    assert LoggerGroup([], run_dir=tmp_path, progress=False).active


@pytest.mark.parametrize("method", ["open", "log", "flush", "close"])
def test_a_failing_logger_warns_once_and_the_others_go_on(method):
    broken, sound, records = Keeper(), Keeper(), fit(0, 8)
    setattr(broken, method, lambda *_: 1 / 0)
    with pytest.warns(AbreastWarning, match="Keeper failed.*ZeroDivisionError") as caught:
        play(records, broken, sound)
    assert len(caught) == 1
    assert sound.records[1:] == records[1:] and sound.calls == ["open", "close"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_only_warns():
    with pytest.warns(AbreastWarning, match="No space left"):
        play(fit(0, 4), JSONLinesLogger("/dev/full"))


def test_a_restart_in_the_middle_of_a_group_closes_and_opens_again():
    keeper = Keeper()
    hub = LoggerGroup([keeper], run_dir=None, progress=False)
    hub.deliver(fit(0, 3, end=False) + fit(2, 3))
    hub.close()
    hub.close()
    assert keeper.calls == ["open", "close", "open", "close"]
    assert [start["restarted"] for start in keeper.of("start")] == [False, True]


def test_loggers_with_no_place_or_the_same_place_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="CSVLogger has nowhere to write"):
        LoggerGroup([CSVLogger()], run_dir=None, progress=False)
    with pytest.raises(ValueError, match="Two loggers would write to"):
        LoggerGroup([CSVLogger(), CSVLogger(tmp_path / "metrics.csv")], run_dir=tmp_path, progress=False)


def test_naming_the_default_log_does_not_write_it_twice(tmp_path):
    play(fit(0, 3, run_dir=tmp_path), JSONLinesLogger(), run_dir=tmp_path)
    assert [one["step"] for one in read_log(tmp_path / "log.jsonl", "step")] == [1, 2, 3]
