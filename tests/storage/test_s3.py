"""Runs on a real S3 server. The oracle is a plain loop, and the bucket is read with s3fs and safetensors alone."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import uuid

import pytest
from safetensors.torch import load, load_file

import abreast
from abreast.callbacks import Checkpoint
from abreast.cli import main
from abreast.errors import CheckpointError
from abreast.storage import remote
from tests.checkpoint.runs import At, trainer_for
from tests.emergency.faults import Faults, quietly
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd, plain_loop
from tests.storage import helpers
from tests.storage.helpers import files_in, folders, logged, step_names, weights_in, whole_steps
from tests.support.backends import require
from tests.support.processes import reserved_port, run, wait_for
from tests.support.s3 import S3Server

pytestmark = [pytest.mark.backend, pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require("s3")
    with contextlib.ExitStack() as stack:
        server = S3Server(tmp_path_factory.mktemp("s3"), stack)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in server.environment().items():
            patch.setenv(name, value)
        server.start()
        yield server


@pytest.fixture
def url(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return f"s3://bucket/{uuid.uuid4().hex}/my run [é]"


@pytest.fixture
def job():
    from tests.storage import job

    return job


def after(steps, model):
    plain_loop(model, make_sgd(model), ([*make_loader()] * 9)[:steps])
    return model


def printed(job, name, url, folder, *others):
    ended = run([sys.executable, job.__file__, name, url, folder, *others], timeout=220)
    return [json.loads(line) for line in ended.stdout.splitlines()]


def test_kills_during_uploads_lose_no_whole_checkpoint(url, tmp_path, job):
    lines = printed(job, "kills", url, tmp_path)
    ends = [line for line in lines if "code" in line]
    assert [end["code"] for end in ends] == [-9] * 5 + [0]
    assert [end["whole"][-1:] for end in ends] == [[], [5], [10], [15], [15], [20]]
    assert [line["start"] for line in lines if "start" in line] == [0, 0, 5, 10, 15, 15]
    assert "step-00000010" in ends[1]["folders"] and ".copying-best" in ends[2]["folders"]
    assert {name.rpartition("/")[0] for name in files_in(url)} == {"", "checkpoints/best", "checkpoints/step-00000020"}
    for name in ("best", "step-00000020"):
        assert_same_weights(weights_in(url, name), after(20, job.make_heavy_model()))
    assert [record["step"] for record in logged(url, "step")] == [*range(1, 21)]


def test_of_two_jobs_that_race_one_trains_and_one_is_refused(url, tmp_path, job):
    (line,) = printed(job, "race", url, tmp_path)
    assert "in use by another job" in line["refused"] and len(logged(url, "start")) == 1
    assert_same_weights(weights_in(url, "step-00000020"), after(20, make_model()))


def test_nodes_with_empty_disks_write_and_read_their_own_shards_at_any_count(url, tmp_path, job, capsys):
    with reserved_port() as port:
        lines = printed(job, "nodes", url, tmp_path, port)
    assert [line["start"] for line in lines if "start" in line] == [0, 7, 12]
    half = len(helpers.contents(url, "checkpoints/step-00000017/shards/rank-00001.safetensors"))
    for line in (line for line in lines if "rank" in line):
        assert {shard for method, shard, _ in line["requests"] if method == "put_object"} == {line["rank"]}
        reads = [(shard, size) for method, shard, size in line["requests"] if method == "get_object"]
        if line["steps"] == 17:
            assert {shard for shard, _ in reads} == {line["rank"]}
        elif line["steps"] == 12:  # its half, and the files that it checks for all
            assert half < sum(size for _, size in reads) < 1.8 * half
    assert main(["inspect", url]) == main(["export", url, "w.safetensors"]) == main(["report", url]) == 0
    assert "sharded over 2 ranks" in capsys.readouterr().out
    assert_same_weights(load_file("w.safetensors"), after(17, job.make_wide_model()))
    assert_same_weights(load(helpers.contents(url, "export/model.safetensors")), after(17, job.make_wide_model()))
    assert not [name for name in files_in(url) if name.startswith(".abreast-shards")]
    (trainer := trainer_for(url, model=job.make_wide_model())).fit(make_loader(), steps=20, resume=True)
    assert_same_weights(trainer.model, after(20, job.make_wide_model()))


def test_a_survivor_uploads_the_last_step_when_rank_0_dies(url, tmp_path):
    faults = Faults(tmp_path, [("on_step_start", 7, 0)])
    options = {"devices": ["cpu"] * 2, "restarts": 1, "metrics": {"accuracy": abreast.metrics.Accuracy()}}
    trainer = trainer_for(url, Checkpoint(every=100, best=False), faults, **options)
    quietly(trainer.fit, make_loader(), steps=12)
    assert faults.starts() == [0, 7] and [record["step"] for record in logged(url, "step")] == [*range(1, 13)]
    assert_same_weights(weights_in(url, "step-00000012"), after(12, make_model()))
    assert not [name for name in files_in(url) if name.startswith(".")]


@pytest.mark.parametrize(
    ("where", "change", "cause"),
    [
        ("s3://absent/run", {}, "bucket does not exist"),
        ("s3://bucket/run", {"AWS_ACCESS_KEY_ID": "reader"}, "Access Denied"),
        ("s3://bucket/run", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "Forbidden|signature"),
        ("s3://bucket/run", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Unable to locate credentials"),
        ("s3://bucket/run", {"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}"}, "Could not connect"),
    ],
)
def test_what_is_missing_is_named_before_the_first_step(url, server, monkeypatch, where, change, cause):
    with reserved_port() as port, pytest.raises(CheckpointError, match=f"Cannot use {where}.*({cause})"):
        for name, value in change.items():
            monkeypatch.setenv(name, value.format(port=port))
        trainer_for(where, At(1, lambda _: pytest.fail("it trained"))).fit(make_loader())
    assert not server.client().exists("absent") and os.listdir() == []


def test_a_server_that_hangs_is_given_up_in_time(url, server, monkeypatch):
    def hang(run):
        monkeypatch.setattr(remote, "ANSWER_SECONDS", 0.3)
        monkeypatch.setattr(remote, "PATIENCE", 1.0)
        server.signal(signal.SIGSTOP)

    trainer = trainer_for(url, At(1, hang))
    try:
        with pytest.raises(CheckpointError, match=r"step 5 could not be written.*does not answer"):
            quietly(trainer.fit, make_loader())
    finally:
        server.signal(signal.SIGCONT)
    assert_same_weights(trainer.model, after(5, make_model()))


def test_training_goes_on_while_the_server_is_away_and_all_arrives_when_it_is_back(url, server):
    def leave(run):
        wait_for(lambda: whole_steps(url))
        server.kill()

    def come_back(run):
        time.sleep(1)
        starting.start()

    starting = threading.Thread(target=server.start)
    callbacks = Checkpoint(every=4, keep=None, best=False), At(5, leave), At(18, come_back)
    trainer_for(url, *callbacks).fit(make_loader(), steps=20)
    starting.join(120)
    assert folders(url) == step_names(4, 8, 12, 16, 20)
    for step in (4, 8, 12, 16, 20):
        assert_same_weights(weights_in(url, *step_names(step)), after(step, make_model()))
    assert [record["step"] for record in logged(url, "step")] == [*range(1, 21)]
