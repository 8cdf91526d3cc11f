"""Each recipe's script learns, with no warning, and gives the same result on one process as on two."""

import ast
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch

from abreast.errors import AbreastWarning

pytestmark = pytest.mark.backend
EXAMPLES = Path(__file__).parents[1] / "examples"
TWO = '["cpu", "cpu"]'


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script as `edit` leaves it, and returns its variables. Sharing this interpreter saves the imports."""
    monkeypatch.chdir(tmp_path)

    def run(name, edit=str):
        source, script = (path := EXAMPLES / name).read_text(encoding="utf-8"), types.ModuleType("__main__")
        assert source.count(TWO) == 1
        monkeypatch.setitem(sys.modules, "__main__", script)
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AbreastWarning)
            exec(compile(edit(source), str(path), "exec"), vars(script))
        assert [str(each.message) for each in caught if issubclass(each.category, AbreastWarning)] == []
        return script

    return run


def on_one(source):
    return source.replace(TWO, '["cpu"]')


def in_float64(source):
    """Up to its `fit`, since what follows gives the model float32."""
    end = next(each.end_lineno for each in ast.parse(source).body if "trainer.fit(" in ast.unparse(each))
    source = "\n".join(source.splitlines()[:end]).replace(TWO, f'{TWO}, precision="fp64"')
    return source.replace("randn(count, 4,", "randn(count, 4, dtype=torch.float64,")  # the GAN's noise


def assert_same_losses(run, name):
    """In float32, rounding switches a ReLU sooner or later, at a step that depends on the processor."""
    one, two = run(name, lambda source: on_one(in_float64(source))), run(name, in_float64)
    assert one.trainer.history["loss"] == pytest.approx(two.trainer.history["loss"], rel=1e-9)


def test_the_check_for_warnings_hears_the_workers(run, tmp_path):
    script = (EXAMPLES / "gan.py").read_text(encoding="utf-8").partition("fakes =")[0]
    (tmp_path / "gan.py").write_text(script.replace(", micro_batch_size=64", "").replace("600", "2"), encoding="utf-8")
    with pytest.raises(AssertionError, match="micro_batch_size"):
        run(tmp_path / "gan.py")


def test_language_model(run):
    two = run("small_language_model.py")
    assert two.perplexity < 0.6 * two.baseline
    assert_same_losses(run, "small_language_model.py")


def test_detection(run):
    two = run("detection.py")
    assert two.last["val_counted"] > 0.8
    assert_same_losses(run, "detection.py")


def test_contrastive_learning(run):
    two = run("contrastive.py")
    assert two.history[-1]["val_matched"] > 0.55 and two.model.log_scale > 2.1
    assert_same_losses(run, "contrastive.py")


def test_gan(run):
    two = run("gan.py")
    assert two.fakes.shape == two.points.shape and torch.corrcoef(two.fakes.T)[0, 1] > 0.5
    assert_same_losses(run, "gan.py")


def test_graphs(run):
    pytest.importorskip("torch_geometric")
    two = run("graphs.py")
    assert two.accuracy > 0.97
    assert_same_losses(run, "graphs.py")


def test_recurrent_state(run):
    two = run("recurrent.py")
    assert two.accuracy > 0.95 > two.forgetful
    assert_same_losses(run, "recurrent.py")


def test_reinforcement_learning(run):
    one, two = run("reinforcement.py", on_one), run("reinforcement.py")
    assert len(two.path) - 1 == 12 and one.path == two.path
    # A move that is k moves from the goal is worth 0.9 ** k.
    values = two.network(torch.tensor(two.path[:-1])).amax(1)
    assert values.tolist() == pytest.approx([0.9**k for k in reversed(range(12))], abs=0.05)


def test_sweep(run):
    pytest.importorskip("optuna")
    one, two = run("sweep.py", on_one), run("sweep.py")
    assert two.study.best_value < 0.1 * two.y.var()
    assert two.pruned and all(len(trial.intermediate_values) < 8 for trial in two.pruned)
    for alone, together in zip(one.study.trials, two.study.trials, strict=True):
        assert together.state == alone.state
        assert together.intermediate_values == pytest.approx(alone.intermediate_values, rel=1e-2)
