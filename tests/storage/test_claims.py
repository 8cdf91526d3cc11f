"""Leases, between jobs that cannot see each other's processes."""

import fcntl
import itertools
import shutil
import threading
import time
from contextlib import suppress

import pytest

from abreast.callbacks import Checkpoint
from abreast.checkpoint.folder import RunFolder
from abreast.errors import CheckpointError
from abreast.storage import claims
from abreast.storage.claims import Claim
from abreast.storage.paths import each
from tests.checkpoint.runs import At, trainer_for
from tests.reference import make_loader
from tests.storage.helpers import files_in, logged, whole_steps
from tests.support.processes import wait_for


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch):
    """Every claim is from another machine."""
    monkeypatch.setattr(claims, "_machine", itertools.count().__next__)
    monkeypatch.setattr(claims, "RENEWAL", 0.02)


@pytest.fixture
def silent(monkeypatch):
    """No claim is renewed, and each soon expires."""
    monkeypatch.setattr(claims, "EXPIRY", 0.2)
    monkeypatch.setattr(Claim, "_keep", lambda self: (self._over.wait(), self._release()))


def test_a_living_holder_keeps_a_second_job_out_and_leaves_nothing(bucket):
    with RunFolder(bucket).lock(), pytest.raises(CheckpointError, match=r"in use by another job \(process"):
        trainer_for(bucket).fit(make_loader())
    assert files_in(bucket) == []


def test_of_many_that_race_one_holds_it_at_a_time(tmp_path):
    inside, most, start = [], [], threading.Barrier(8)

    def race(_):
        start.wait(60)
        with Claim(tmp_path, patience=120):
            inside.append(1)
            time.sleep(0.01)
            most.append(len(inside))
            inside.pop()

    each(race, range(8))
    assert most == [1] * 8


def test_of_two_that_race_exactly_one_is_refused(tmp_path):
    def race(_):
        start.wait(60)
        with suppress(CheckpointError), Claim(tmp_path):
            return refused.wait(60)
        refused.set()
        return False

    for _ in range(10):
        start, refused = threading.Barrier(2), threading.Event()
        assert sorted(each(race, range(2))) == [False, True]


def test_a_dead_nodes_locks_that_the_file_server_keeps_do_not_keep_the_next_job_out(tmp_path, silent):
    with RunFolder(tmp_path).lock(), open(tmp_path / ".writer", "rb") as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        trainer_for(tmp_path).fit(make_loader())
    assert whole_steps(str(tmp_path)) == [5]


@pytest.mark.filterwarnings("ignore::abreast.errors.AbreastWarning")
def test_a_job_that_wakes_up_after_its_successor_has_finished_writes_nothing_more(bucket, silent):
    def successor(run):
        thread = threading.Thread(target=lambda: trainer_for(bucket).fit(make_loader(), epochs=3, resume=True))
        thread.start()
        thread.join(120)

    with pytest.raises(CheckpointError, match="Another job has taken over"):
        trainer_for(bucket, Checkpoint(every=4), At(2, successor)).fit(make_loader(), steps=8)
    assert whole_steps(bucket) == [5, 10, 15]
    assert [record["step"] for record in logged(bucket, "step")] == [*range(1, 16)]


def test_a_job_that_has_lost_its_claim_stops_training(tmp_path):
    def usurp(run):
        (tmp_path / ".job-2-ended-0").touch()
        wait_for(lambda: any(claim.lost for claim in claims._held.values()))
        time.sleep(0.25)  # until the next records are delivered

    with pytest.raises(CheckpointError, match="taken over"):
        trainer_for(tmp_path, At(2, usurp), At(4, lambda _: pytest.fail("it went on"))).fit(make_loader())


def test_a_copy_of_a_running_jobs_folder_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_machine", list)
    monkeypatch.setattr(claims, "RENEWAL", 600)
    with (
        RunFolder(tmp_path / "run").lock(),
        RunFolder(shutil.copytree(tmp_path / "run", tmp_path / "copy")).lock() as own,
    ):
        assert not own.took_over
