"""Each recipe's script learns, with no warning, and gives the same result on one process as on two."""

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
def on_one_and_two(tmp_path, monkeypatch):
    """Runs a script, and returns its variables from each run. Sharing this interpreter saves the imports."""
    monkeypatch.chdir(tmp_path)

    def run(path, source):
        script = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", script)
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AbreastWarning)
            exec(compile(source, str(path), "exec"), vars(script))
        assert [str(each.message) for each in caught if issubclass(each.category, AbreastWarning)] == []
        return script

    def both(name):
        source = (path := EXAMPLES / name).read_text(encoding="utf-8")
        assert source.count(TWO) == 1
        return run(path, source.replace(TWO, '["cpu"]')), run(path, source)

    return both


def assert_same_losses(one, two):
    """The scripts train in float32, and training amplifies its rounding."""
    assert one.trainer.history["loss"] == pytest.approx(two.trainer.history["loss"], rel=1e-3)


def test_the_check_for_warnings_hears_the_workers(on_one_and_two, tmp_path):
    script = (EXAMPLES / "gan.py").read_text(encoding="utf-8").partition("fakes =")[0]
    (tmp_path / "gan.py").write_text(script.replace(", micro_batch_size=64", "").replace("600", "2"), encoding="utf-8")
    with pytest.raises(AssertionError, match="micro_batch_size"):
        on_one_and_two(tmp_path / "gan.py")


def test_language_model(on_one_and_two):
    one, two = on_one_and_two("small_language_model.py")
    assert two.perplexity < 0.6 * two.baseline
    assert_same_losses(one, two)


def test_detection(on_one_and_two):
    one, two = on_one_and_two("detection.py")
    assert two.last["val_counted"] > 0.8
    assert_same_losses(one, two)


def test_contrastive_learning(on_one_and_two):
    one, two = on_one_and_two("contrastive.py")
    assert two.history[-1]["val_matched"] > 0.55 and two.model.log_scale > 2.1
    assert_same_losses(one, two)


def test_gan(on_one_and_two):
    one, two = on_one_and_two("gan.py")
    assert two.fakes.shape == two.points.shape and torch.corrcoef(two.fakes.T)[0, 1] > 0.5
    assert_same_losses(one, two)


def test_graphs(on_one_and_two):
    pytest.importorskip("torch_geometric")
    one, two = on_one_and_two("graphs.py")
    assert two.accuracy > 0.97
    assert_same_losses(one, two)


def test_recurrent_state(on_one_and_two):
    one, two = on_one_and_two("recurrent.py")
    assert two.accuracy > 0.95 > two.forgetful
    assert_same_losses(one, two)


def test_reinforcement_learning(on_one_and_two):
    one, two = on_one_and_two("reinforcement.py")
    assert len(two.path) - 1 == 12 and one.path == two.path
    # A move that is k moves from the goal is worth 0.9 ** k.
    values = two.network(torch.tensor(two.path[:-1])).amax(1)
    assert values.tolist() == pytest.approx([0.9**k for k in reversed(range(12))], abs=0.05)


def test_sweep(on_one_and_two):
    pytest.importorskip("optuna")
    one, two = on_one_and_two("sweep.py")
    assert two.study.best_value < 0.1 * two.y.var()
    assert two.pruned and all(len(trial.intermediate_values) < 8 for trial in two.pruned)
    for alone, together in zip(one.study.trials, two.study.trials, strict=True):
        assert together.state == alone.state
        assert together.intermediate_values == pytest.approx(alone.intermediate_values, rel=1e-2)
