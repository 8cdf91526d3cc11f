"""TensorBoard, MLflow and Weights & Biases, each read back with its own library and none near a network."""

import json
import math
import struct
import sys
from pathlib import Path

import fsspec
import pytest
import torch

from abreast.callbacks import MLflowLogger, TensorBoardLogger, WandbLogger
from abreast.errors import AbreastWarning
from abreast.media import image_fields
from tests.callbacks.records import fit, picture, pixels, play, record, start
from tests.checkpoint.runs import trainer_for
from tests.reference import make_loader
from tests.report.pages import Page
from tests.support.processes import Job, reserved_port

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")

LOSSES = [(step, pytest.approx(1 / step)) for step in range(1, 13)]
VAL_LOSSES = [(step, pytest.approx(2 / step)) for step in (4, 8, 12)]
HISTOGRAM = record("histogram", 12, name="gradient/w", edges=[0.0, 1.0, 2.0], counts=[3, 4])
SHADES = [(step, [[step] * 3] * 2) for step in (4, 8, 12)]
TEXT = "\n# *a* <img src=http://x.invalid/y></pre></code>&amp; ![b](c)\n```\n\td\n```\n  \n~~~\n|é|\n|-|\n~~~\n"
ODD_NAMES = ["../../../up", "/root", "a\\..\\b", "a?b", "a*b", "é" * 200, "..", "a//b\n"]
ADDRESS = "wandb-artifact://a/b/c:v0"


def with_media(records, **params):
    """Adds hyperparameters to each start, from two callbacks, and an image and a text to each epoch."""
    for one in records:
        yield one
        if one["kind"] == "start":
            yield record("hyperparameters", one["step"], params={"net.depth": 3, "wide": True, "from": ADDRESS})
            yield record("hyperparameters", one["step"], params=params)
        elif one["kind"] == "epoch":
            yield picture(one["step"], "val/loss")
            yield record("text", one["step"], name="val/loss", text=f"{TEXT}{one['step']}")


def broken_run(make_logger, folder):
    """A worker restart from step 2, a kill at step 9, and a resume from step 6 by a new logger."""
    records = fit(0, 5, run_dir=folder, end=False) + fit(2, 9, run_dir=folder, end=False)
    play(with_media(records, lr=0.1), make_logger(), run_dir=folder)
    yield
    *records, end = fit(6, 12, run_dir=folder)
    records += [picture(12, name) for name in ODD_NAMES]
    records += [record("text", 12, name=name, text="odd") for name in ODD_NAMES]
    records += [record(kind, 12, own="fields") for kind in ("image", "text", "hyperparameters")]  # from run.emit
    play(with_media([*records, HISTOGRAM, end], lr=0.01), make_logger(), run_dir=folder)
    yield


def test_tensorboard_shows_each_step_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    parts = broken_run(TensorBoardLogger, tmp_path)
    next(parts)
    newest = max((tmp_path / "tensorboard").iterdir())
    newest.write_bytes(newest.read_bytes()[:-7])
    next(parts)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard"), reader.STORE_EVERYTHING_SIZE_GUIDANCE).Reload()
    assert [(event.step, event.value) for event in events.Scalars("step/loss")] == LOSSES
    assert [(event.step, event.value) for event in events.Scalars("val_loss")] == VAL_LOSSES
    assert len(events.Scalars("step/lr")) == 12
    (histogram,) = events.Histograms("gradient/w")
    assert (histogram.histogram_value.bucket, histogram.histogram_value.bucket_limit) == ([3, 4], [1, 2])

    from tensorboard import plugin_util
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    images = events.Images("image/val/loss")
    assert [(each.step, pixels(each.encoded_image_string).tolist()) for each in images] == SHADES
    assert len(events.Tags()["images"]) == 1 + len(ODD_NAMES)
    events = EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0}).Reload()  # the reader of its server
    texts = events.Tensors("text/val/loss")
    assert [each.step for each in texts] == [4, 8, 12] and "text/val/loss" in events.PluginTagToContent("text")
    for render in (plugin_util.markdown_to_safe_html, plugin_util.safe_html):  # with and without "Enable Markdown"
        page = Page(render(texts[0].tensor_proto.string_val[0]))
        assert (page.tags, "".join(page.words)) == ([("pre", {}), ("code", {})], f"{TEXT}4")
    (content,) = events.PluginTagToContent("hparams").values()
    found = {
        name: value.ListFields()[0][1] for name, value in parse_session_start_info_plugin_data(content).hparams.items()
    }
    assert found == {"net.depth": 3, "wide": True, "from": ADDRESS, "lr": 0.1}
    assert b"lr: 0.01" in events.Tensors("hyperparameters")[-1].tensor_proto.string_val[0]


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


@pytest.mark.backend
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
    given = {"net.depth": "3", "wide": "True", "from": ADDRESS, "lr": "0.1", "lr from step 6": "0.01"}
    assert run.data.params == {"seed": "0", "width": "8", **given}
    files = Path(store.download_artifacts(run.info.run_id, ""))
    images = [(int(path.name.split("+")[2]), pixels(path.read_bytes()).tolist()) for path in files.glob("*/val*.png")]
    assert sorted(images) == SHADES and run.data.tags["mlflow.loggedImages"] == "True"
    texts = {int(path.stem): path.read_text("utf-8") for path in files.glob("text/val/loss/*.txt")}
    assert texts == {step: f"{TEXT}{step}" for step in (4, 8, 12)}
    assert [len([*files.rglob(pattern)]) for pattern in ("*.png", "*.txt")] == [3 + len(ODD_NAMES)] * 2


@pytest.mark.backend
def test_mlflow_gives_each_change_of_a_parameter_a_key(store):
    logger = MLflowLogger(tracking_uri=store.tracking_uri)
    changes = [(0, "a"), (9, "b"), (9, "b"), (10, "a"), (10, "c"), (11, "c")]
    many = record("hyperparameters", 11, params={"seed": 7, "../@": None} | {f"n{index}": 0 for index in range(150)})
    play([start(), *(record("hyperparameters", step, params={"p": value}) for step, value in changes), many], logger)
    params = store.get_run(logger.run_id).data.params
    assert len(params) == 157 and (params["seed"], params["seed from step 11"], params["_../_40_"]) == (
        "0",
        "7",
        "None",
    )
    changed = {key: value for key, value in params.items() if key.startswith("p")}
    assert changed == {"p": "a", "p from step 9": "b", "p from step 10": "a", "p from step 10.1": "c"}


@pytest.mark.backend
def test_mlflow_takes_an_image_that_is_too_thin_for_its_thumbnail(store):
    logger, strip = MLflowLogger(tracking_uri=store.tracking_uri), torch.ones(2, 784)
    play([start(), record("image", 3, **image_fields("weights", strip))], logger)
    file = Path(store.download_artifacts(logger.run_id, "images/weights/00000003.png"))
    assert pixels(file.read_bytes()).tolist() == [[255] * 784] * 2


@pytest.mark.backend
def test_mlflow_takes_any_name_nan_and_more_than_one_batch(store):
    logger = MLflowLogger(tracking_uri=store.tracking_uri)
    values = {"top@5": 1.0, "top#5": 2.0, "../up": math.nan} | {f"n{index}": 0.0 for index in range(1100)}
    play([start(), record("step", 1, values=values)], logger)
    metrics = store.get_run(logger.run_id).data.metrics
    assert (len(metrics), metrics["step/top_40_5"], metrics["step/top_23_5"]) == (1103, 1.0, 2.0)
    assert math.isnan(metrics["step/_../up"])


@pytest.mark.backend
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
    folders = sorted(tmp_path.glob("run/wandb/offline-run-*"))
    records = [one for folder in folders for path in folder.glob("*.wandb") for one in wandb_records(path)]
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

    files = {
        path.relative_to(top).as_posix(): path
        for top in (each / "files" for each in folders)
        for path in top.rglob("*")
    }

    def logged(key):
        found = [(int(row["_step"]), json.loads(row[f"{key}.path"])) for row in rows if f"{key}.path" in row]
        return sorted((step, files[name].read_bytes()) for step, name in found)

    assert [(step, pixels(png).tolist()) for step, png in logged("image/val/loss")] == SHADES
    for (step, data), expected in zip(logged("text/val/loss"), (4, 8, 12), strict=True):
        page = Page(data.decode())
        assert [tag for tag, _ in page.tags] == ["meta", "pre"]
        assert (step, "".join(page.words)) == (expected, f"\n{TEXT}{expected}")  # a browser drops that newline
    for suffix in ("png", "html"):
        named = {json.loads(value) for row in rows for value in row.values() if value.endswith(f'.{suffix}"')}
        assert len(named) == 3 + len(ODD_NAMES) and named <= files.keys()
    updates = [(each.key, json.loads(each.value_json)) for one in records for each in one.config.update]
    assert {("lr", 0.1), ("lr", 0.01), ("net.depth", 3), ("wide", True), ("from", repr(ADDRESS))} <= {
        update for update in updates if not isinstance(update[1], dict)
    }
