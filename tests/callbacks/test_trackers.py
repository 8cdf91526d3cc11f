"""TensorBoard, MLflow and Weights & Biases, each read back with its own library and none near a network."""

import math
import struct
import sys

import fsspec
import pytest

from abreast.callbacks import MLflowLogger, TensorBoardLogger, WandbLogger
from abreast.errors import AbreastWarning
from tests.callbacks.records import fit, play, record, start
from tests.checkpoint.runs import trainer_for
from tests.reference import make_loader
from tests.support.processes import Job, reserved_port

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")

LOSSES = [(step, pytest.approx(1 / step)) for step in range(1, 13)]
VAL_LOSSES = [(step, pytest.approx(2 / step)) for step in (4, 8, 12)]
HISTOGRAM = record("histogram", 12, name="gradient/w", edges=[0.0, 1.0, 2.0], counts=[3, 4])


def broken_run(make_logger, folder):
    """A worker restart from step 2, a kill at step 9, and a resume from step 6 by a new logger."""
    play(fit(0, 5, run_dir=folder, end=False) + fit(2, 9, run_dir=folder, end=False), make_logger(), run_dir=folder)
    yield
    *records, end = fit(6, 12, run_dir=folder)
    play([*records, HISTOGRAM, end], make_logger(), run_dir=folder)
    yield


def test_tensorboard_shows_each_step_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    parts = broken_run(TensorBoardLogger, tmp_path)
    next(parts)
    newest = max((tmp_path / "tensorboard").iterdir())
    newest.write_bytes(newest.read_bytes()[:-7])
    next(parts)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("step/loss")] == LOSSES
    assert [(event.step, event.value) for event in events.Scalars("val_loss")] == VAL_LOSSES
    assert len(events.Scalars("step/lr")) == 12
    (histogram,) = events.Histograms("gradient/w")
    assert (histogram.histogram_value.bucket, histogram.histogram_value.bucket_limit) == ([3, 4], [1, 2])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("DO_NOT_TRACK", "true")
        folder = tmp_path_factory.mktemp("mlflow")
        patch.chdir(folder)  # where MLflow puts its folder for artifacts
        mlflow = pytest.importorskip("mlflow")
        pytest.importorskip("alembic")
        yield mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")


def test_mlflow_continues_one_run_with_each_step_once(store, tmp_path):
    def make():
        return MLflowLogger("broken", tracking_uri=store.tracking_uri, params={"width": 8}, tags={"who": "me"})

    statuses = []
    for _ in broken_run(make, tmp_path):
        (run,) = store.search_runs([store.get_experiment_by_name("broken").experiment_id])
        statuses.append(run.info.status)
    assert statuses == ["FAILED", "FINISHED"]
    assert (run.info.run_name, run.data.params["width"], run.data.tags["who"]) == (tmp_path.name, "8", "me")
    for key, expected in [("step/loss", LOSSES), ("val_loss", VAL_LOSSES)]:
        assert sorted((m.step, m.value) for m in store.get_metric_history(run.info.run_id, key)) == expected


def test_mlflow_takes_any_name_nan_and_more_than_one_batch(store):
    logger = MLflowLogger(tracking_uri=store.tracking_uri)
    values = {"top@5": 1.0, "top#5": 2.0, "../up": math.nan} | {f"n{index}": 0.0 for index in range(1100)}
    play([start(), record("step", 1, values=values)], logger)
    metrics = store.get_run(logger.run_id).data.metrics
    assert (len(metrics), metrics["step/top_40_5"], metrics["step/top_23_5"]) == (1103, 1.0, 2.0)
    assert math.isnan(metrics["step/_../up"])


def test_an_mlflow_store_that_refuses_values_only_warns(store):
    logger = MLflowLogger(tracking_uri=store.tracking_uri)

    def records():
        yield start()
        store.delete_run(logger.run_id)
        yield from fit(0, 4)[1:]

    with pytest.warns(AbreastWarning, match="MLflowLogger failed"):
        play(records(), logger)


@pytest.mark.backend
def test_mlflow_on_a_real_server_takes_its_variables_and_continues_a_run_that_is_in_a_store(tmp_path, monkeypatch):
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with reserved_port() as port:
        for name, value in {**variables, "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}.items():
            monkeypatch.setenv(name, value)
        serve = ["server", "--host", "127.0.0.1", "--port", port, "--workers", 1, "--backend-store-uri", "sqlite:///db"]
        with Job([sys.executable, "-m", "mlflow", *serve], cwd=tmp_path) as server:
            from mlflow import MlflowClient

            server.wait_for(lambda: "startup complete" in "".join(server.output()), 200)
            monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from the job")
            for epochs in (1, 2):
                trainer_for(f"memory://{tmp_path.name}/lr 0.1", MLflowLogger()).fit(
                    make_loader(), epochs=epochs, resume=True
                )
            client = MlflowClient()
            experiment = client.get_experiment_by_name("from the job").experiment_id
            (run,) = client.search_runs([experiment])
            assert (run.info.run_name, run.info.status) == ("lr 0.1", "FINISHED")
            assert sorted(each.step for each in client.get_metric_history(run.info.run_id, "step/loss")) == [
                *range(1, 11)
            ]
            play(fit(0, 1), named := MLflowLogger("from the script"))
            monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
            monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
            play(fit(0, 1), by_id := MLflowLogger())
            assert [client.get_run(each.run_id).info.experiment_id == experiment for each in (named, by_id)] == [
                False,
                True,
            ]


def wandb_records(path):
    """An offline run's file is W&B's own messages in LevelDB's log format, for which it ships no Python reader."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 < 7:
            at += -at % 32768
        length, part = struct.unpack_from("<HB", data, at + 4)
        message += data[at + 7 : at + 7 + length]
        at += 7 + length
        if part in (1, 4):  # the whole, or the last part
            yield Record.FromString(message)
            message = b""


@pytest.mark.parametrize("in_store", [False, True])
def test_wandb_keeps_its_id_and_logs_each_step_once(tmp_path, monkeypatch, in_store):
    monkeypatch.chdir(tmp_path)
    run_dir = f"memory://{tmp_path.name}" if in_store else tmp_path / "run"
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    # Without these W&B asks the machine about its hardware and its cloud.
    quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "disable_git": True}
    try:
        list(broken_run(lambda: WandbLogger("tests", settings={**quiet, "console": "off"}), run_dir))
    finally:
        wandb.teardown()
    if in_store:
        fsspec.filesystem("memory").get(run_dir, str(tmp_path / "run"), recursive=True)
    records = [one for path in tmp_path.glob("run/wandb/offline-run-*/*.wandb") for one in wandb_records(path)]
    assert len({(one.run.run_id, one.run.project) for one in records if one.HasField("run")}) == 1
    assert {one.run.resume for one in records if one.HasField("run")} == {False, True}
    rows = [
        {item.key or ".".join(item.nested_key): item.value_json for item in one.history.item}
        for one in records
        if one.HasField("history")
    ]
    for key, expected in [("step/loss", LOSSES), ("val_loss", VAL_LOSSES)]:
        assert sorted((int(row["_step"]), float(row[key])) for row in rows if key in row) == expected
    assert [row["gradient/w.values"].replace(" ", "") for row in rows if "gradient/w.values" in row] == ["[3,4]"]
