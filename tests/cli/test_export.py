import pytest
import torch
from safetensors.torch import load_file

from abreast.cli import main
from tests.checkpoint.helpers import save, snapshot, truncate
from tests.reference import assert_same_weights, make_model


def export(*words):
    return main(["export", *map(str, words)])


@pytest.mark.parametrize(("name", "load"), [("new é/w.safetensors", load_file), ("w.pt", torch.load)])
def test_the_file_loads_strictly_into_the_plain_model(tmp_path, name, load):
    model, other = (make_model(torch.nn.BatchNorm1d(8), seed=seed) for seed in (0, 1))
    save(tmp_path / "run", snapshot(weights=model.state_dict()))
    assert export(tmp_path / "run", tmp_path / name) == 0
    other.load_state_dict(load(tmp_path / name), strict=True)
    assert_same_weights(other, model, 0)


def test_it_takes_the_best_or_the_average_and_converts_only_floats(tmp_path):
    weights = {"w": torch.tensor([1.5, torch.inf]), "count": torch.tensor(3)}
    save(tmp_path, snapshot(1, weights), names=["best"])
    save(tmp_path, snapshot(2, weights | {"count": torch.tensor(4)}, {"engine": {"average": {"w": torch.ones(2)}}}))
    assert export(tmp_path, tmp_path / "best.safetensors", "--best", "--dtype", "bfloat16") == 0
    assert_same_weights(load_file(tmp_path / "best.safetensors"), weights | {"w": weights["w"].bfloat16()}, 0)
    assert export(tmp_path, tmp_path / "mean.pt", "--average") == 0
    assert_same_weights(torch.load(tmp_path / "mean.pt"), {"w": torch.ones(2), "count": torch.tensor(4)}, 0)


def test_a_modules_extra_state_needs_torchs_format(tmp_path, capsys):
    save(tmp_path, snapshot(weights={"w": torch.ones(1), "a._extra_state": {"n": 2}}))
    assert export(tmp_path, tmp_path / "w.safetensors") == 2
    assert "cannot hold a._extra_state" in capsys.readouterr().err
    assert export(tmp_path, tmp_path / "w.pt") == 0
    assert torch.load(tmp_path / "w.pt", weights_only=True)["a._extra_state"] == {"n": 2}


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("taken.pt", [], "--force"),
        ("w.onnx", [], "must be a file that ends in .safetensors"),
        ("checkpoints/step-00000001/weights.safetensors", ["--force"], "inside a checkpoint"),
        ("w.pt", ["--average"], "no averaged weights"),
        ("w.pt", ["--best"], "no best checkpoint"),
        ("w.pt", ["--dtype", "float16"], "w holds values too large for float16"),
    ],
)
def test_bad_input_is_refused_and_no_file_changes(tmp_path, capsys, name, options, reason):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    save(tmp_path, snapshot(weights={"w": torch.tensor([1e6])}))
    (tmp_path / "taken.pt").write_text("mine")
    before = files()
    assert export(tmp_path, tmp_path / name, *options) == 2
    assert reason in capsys.readouterr().err and files() == before


def test_a_damaged_checkpoint_is_not_exported(tmp_path, capsys):
    save(tmp_path, snapshot(1))
    truncate((damaged := save(tmp_path, snapshot(2))) / "weights.safetensors")
    assert export(damaged, tmp_path / "w.pt") == 1 and not (tmp_path / "w.pt").exists()
    (tmp_path / "w.pt").touch()
    assert export(tmp_path, tmp_path / "w.pt", "--force") == 0
    assert "Taking step-00000001 instead" in capsys.readouterr().err
    assert torch.load(tmp_path / "w.pt")["w"].tolist() == [1, 1, 1]
