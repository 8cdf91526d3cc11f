"""Runs that earlier versions wrote must open for ever. If one of these fails, mend the reader, never the folder."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from abreast.checkpoint.decoding import DECODERS
from abreast.checkpoint.manifest import VERSION
from abreast.checkpoint.reading import read
from abreast.cli import main
from tests.checkpoint.golden.make import (
    HERE,
    STOP,
    Box,
    make_loader,
    make_parts,
    make_trainer,
    others,
    since_version_2,
    values,
)
from tests.checkpoint.helpers import assert_identical
from tests.reference import assert_same_weights, plain_loop

RUNS = [f"v{version}-{layout}" for version in range(1, VERSION + 1) for layout in ("plain", "sharded")]
RUNS += [f"v{version}-history" for version in range(2, VERSION + 1)]
CHECKPOINT = f"checkpoints/step-{STOP:08d}"


def after(steps):
    model, optimizer, scheduler = make_parts()
    plain_loop(model, optimizer, ([*make_loader()] * 3)[:steps], scheduler=scheduler)
    return model


@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_to_the_plain_loops_weights_with_its_metrics_and_its_log(tmp_path, name):
    run_dir = shutil.copytree(HERE / name, tmp_path / name)
    trainer = make_trainer(run_dir, Box(), devices="cpu")
    history = trainer.fit(make_loader(), make_loader(), epochs=3, resume=True)
    assert_same_weights(trainer.model, after(9))
    unbroken = make_trainer(tmp_path / "unbroken", Box(), devices="cpu").fit(make_loader(), make_loader(), epochs=3)
    for row, expected in zip(history, unbroken, strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    records = [json.loads(line) for line in (run_dir / "log.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records if record["kind"] == "start"] == [0, STOP]
    assert [record["step"] for record in records if record["kind"] == "step"] == [*range(1, 10)]


@pytest.mark.parametrize("name", RUNS)
def test_the_commands_open_it(tmp_path, name):
    assert main(["inspect", str(HERE / name), "--weights"]) == 0
    assert main(["export", str(HERE / name), str(tmp_path / "weights.safetensors")]) == 0
    assert_same_weights(load_file(tmp_path / "weights.safetensors"), after(STOP))


def test_the_older_rows_of_the_history_come_from_its_parts():
    assert "cell/0" not in (HERE / "v2-history" / CHECKPOINT / "state.json").read_text()
    first, _ = read(HERE / "v2-history" / CHECKPOINT)["state"]["history"]
    assert (first["step"], first["cell/299"]) == (3, 299.5)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_type_of_value_is_in_it_and_comes_back(version):
    path = HERE / f"v{VERSION}-plain" / CHECKPOINT
    assert all(f'"$":"{tag}"' in (path / "state.json").read_text() for tag in DECODERS)
    box = read(HERE / f"v{version}-plain" / CHECKPOINT)["state"]["objects"]["box"]
    expected = values() | (since_version_2() if version > 1 else {})
    assert_identical({key: box[key] for key in expected}, expected)

    def draws(python, own, legacy, modern):
        return python.random(), torch.rand(1, generator=own).item(), legacy.rand(), modern.random()

    assert draws(*box["generators"]) == draws(*others()["generators"])
    assert box["point"].x == 1 and torch.nn.parameter.is_lazy(box["lazy"])
