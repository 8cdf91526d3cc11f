import math
import pickle
import sys

import pytest

from abreast.history import History, headline, matrices, panels, without_matrices

ROWS = [
    {"epoch": 0, "step": 2, "val_loss": 0.9},
    {"epoch": 0, "step": 4, "loss": 1.0, "val_loss": 0.8, "f1/cat": 0.5, "_cost $x^$": 3.0},
    {"epoch": 1, "step": 8, "loss": 0.5, "val_loss": 0.6, "f1/cat": 0.7, "_cost $x^$": 2.0},
]


def test_is_a_list_of_rows_whose_columns_line_up():
    history = pickle.loads(pickle.dumps(History(ROWS)))
    assert history == ROWS and history[-1] == ROWS[-1]
    assert history["val_loss"] == [0.9, 0.8, 0.6]
    assert history["loss"] == pytest.approx([math.nan, 1.0, 0.5], nan_ok=True)
    assert history[1:]["step"] == [4, 8]


def test_an_unknown_column_lists_the_known_ones():
    with pytest.raises(KeyError, match=r"no column 'acc'.*val_loss, loss"):
        History(ROWS)["acc"]


def test_becomes_a_data_frame():
    pytest.importorskip("pandas")
    frame = History(ROWS).to_pandas()
    assert list(frame.columns) == ["epoch", "step", "val_loss", "loss", "f1/cat", "_cost $x^$"]
    assert frame["loss"].dropna().tolist() == [1.0, 0.5]


def test_plots_training_and_validation_together_and_names_as_text(tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    figure = History(ROWS).plot(path=tmp_path / "curves.png")
    assert [axes.get_title() for axes in figure.axes] == ["loss", "f1/cat", "_cost $x^$"]
    drawn = {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}
    assert drawn == {"val_loss": [[2, 0.9], [4, 0.8], [8, 0.6]], "loss": [[4, 1.0], [8, 0.5]]}
    assert [text.get_text() for text in figure.axes[2].get_legend().get_texts()] == ["_cost $x^$"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="Unknown column 'acc'"):
        History(ROWS).plot("acc")
    with pytest.raises(ValueError, match="empty"):
        History().plot()


@pytest.mark.parametrize(("method", "package"), [("plot", "matplotlib"), ("to_pandas", "pandas")])
def test_a_missing_package_is_named(method, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {package}$"):
        getattr(History(ROWS), method)()


def test_a_logged_loss_term_is_not_taken_for_a_loader():
    columns = ["loss", "kl_loss", "val_loss", "val_kl_loss", "acc", "far_away_loss", "far_away_acc"]
    assert panels(columns) == {
        "loss": ["loss", "val_loss", "far_away_loss"],
        "kl_loss": ["kl_loss", "val_kl_loss"],
        "acc": ["acc", "far_away_acc"],
    }


def test_a_few_sub_names_are_headline_values_and_many_are_not():
    few = ["loss/kl", "loss/pixels", "f1"]
    assert headline([*few, *(f"f1/{n}" for n in range(4))]) == few


def test_finds_whole_matrices_only_even_with_slashes_in_labels():
    labels = ["cat", "n/a"]
    values = {f"m/x/{a}/{b}": 1 for a in labels for b in labels} | {"f1/cat": 1, "half/0/0": 1, "half/1/1": 1}
    assert matrices(values) == {"m/x": labels}
    assert list(without_matrices(values)) == ["f1/cat", "half/0/0", "half/1/1"]
