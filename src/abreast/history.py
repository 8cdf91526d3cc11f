"""`History`, which `fit` returns, and helpers that group its column names."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from importlib import import_module
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, Any

from abreast.errors import unknown_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

MAX_PANELS = 36


class History(list[dict[str, Any]]):
    """The result of `fit`: a list with one row for each epoch, and for each validation within an epoch.

    A row is a dict of `epoch` (from 0), `step`, the training values and the validation values.
    `history[-1]` is the last row, and `history["val_loss"]` is a column.
    """

    @property
    def columns(self) -> list[str]:
        """The names in any row, in order of first appearance."""
        return list(dict.fromkeys(name for row in self for name in row))

    def __getitem__(self, key: Any) -> Any:
        """Selects a row, several rows or a column.

        Args:
            key: A row's index, a slice of rows, or a column's name.

        Returns:
            The row, a `History` of the rows, or a list with the column's value in each row (NaN where it is missing).
        """
        if isinstance(key, slice):
            return History(super().__getitem__(key))
        if not isinstance(key, str):
            return super().__getitem__(key)
        if self and not any(key in row for row in self):
            raise KeyError(f"The history has no column {key!r}. It has: {', '.join(self.columns[:50])}.")
        return [row.get(key, math.nan) for row in self]

    def to_pandas(self) -> DataFrame:
        """Converts the history to a table. Needs pandas.

        Returns:
            A pandas DataFrame with the same rows and columns.
        """
        require("pandas", "pandas", "History.to_pandas()")
        return import_module("pandas").DataFrame(list(self))

    def plot(self, *names: str, path: str | PathLike[str] | None = None) -> Figure:
        """Plots columns against the step, one panel per name. Needs matplotlib.

        Args:
            *names: Columns, or metrics such as "loss" for their training and validation columns together.
                Defaults to all, except families of four or more sub-names such as "f1/0" to "f1/9".
            path: A file to save the figure to.

        Returns:
            The matplotlib figure.
        """
        require("matplotlib", "matplotlib", "History.plot()")
        chosen = self._select_panels(names)
        pyplot = import_module("matplotlib.pyplot")
        ncols = min(len(chosen), 3)
        nrows = math.ceil(len(chosen) / ncols)
        figure = pyplot.figure(figsize=(4.4 * ncols, 3.2 * nrows), layout="constrained")
        for number, (title, columns) in enumerate(chosen.items(), start=1):
            axes = figure.add_subplot(nrows, ncols, number, xlabel="step")
            lines = []
            for column in columns:
                steps, values = zip(*((row["step"], row[column]) for row in self if column in row), strict=True)
                lines += axes.plot(steps, values, marker="." if len(steps) < 50 else "", label=column)
            axes.set_title(title, parse_math=False)  # a dollar sign in a name is no formula
            for text in axes.legend(lines, columns).get_texts():
                text.set_parse_math(False)
            axes.grid(alpha=0.3)
        return finish_figure(figure, path)

    def _select_panels(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        columns = [name for name in self.columns if name not in ("epoch", "step")]
        if not columns:
            raise ValueError("The history is empty, so there is nothing to plot. Call fit first.")
        known = panels(columns)
        for name in names:
            if name not in known and name not in columns:
                raise unknown_name("column", name, columns[:50])
        chosen = {name: known.get(name, [name]) for name in names or headline(known)}
        if len(chosen) > MAX_PANELS:
            raise ValueError(f"{len(chosen)} panels are more than {MAX_PANELS}. Name some: history.plot('loss').")
        return chosen


def require(module: str, package: str, user: str) -> None:
    """Raises an error if `module` is missing. It names the `package`, since abreast's extras are on no index."""
    if find_spec(module) is None:
        raise ModuleNotFoundError(f"{user} needs {module}. Install it: pip install {package}", name=module)


def finish_figure(figure: Figure, path: str | PathLike[str] | None) -> Figure:
    """Saves it if there is a path, and otherwise leaves it for `pyplot.show`."""
    pyplot = import_module("matplotlib.pyplot")
    if path is not None:
        figure.savefig(path)
    if path is not None or "inline" in pyplot.get_backend():  # a notebook would show the result twice
        pyplot.close(figure)
    return figure


def set_apart(name: str) -> str:
    """What a value from `Output.logs` is called where one of ours has its name."""
    return f"{name} (logged)"


def headline(names: Collection[str]) -> list[str]:
    """The names shown by default: all except families of four or more sub-names, such as per-class values."""
    family = Counter(name.partition("/")[0] for name in names if "/" in name)
    return [name for name in names if "/" not in name or family[name.partition("/")[0]] < 4 or name.endswith("/loss")]


def panels(columns: Collection[str]) -> dict[str, list[str]]:
    """Groups columns by metric: "loss" holds "loss", "val_loss" and each named loader's "NAME_loss"."""
    losses = [name for name in columns if name.endswith("_loss")]
    # "kl_loss" beside "val_kl_loss" is a logged value, and neither names a loader.
    prefixes = [a[:-4] for a in losses if not any(b.endswith(f"_{a}") or a.endswith(f"_{b}") for b in losses)]
    prefixes = sorted({"val_", *prefixes}, key=len, reverse=True)
    found: dict[str, list[str]] = {}
    for name in columns:
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        found.setdefault(name[len(prefix) :], []).append(name)
    return found


def matrices(names: Collection[str]) -> dict[str, list[str]]:
    """The labels of each square matrix whose cells are among `names` as "NAME/row/column"."""
    diagonals: dict[str, list[str]] = {}
    for name in names:
        cut = name.find("/")
        while cut >= 0:  # names and labels may hold slashes themselves, so look for "label/label" after each
            label = name[cut + 1 : (cut + 1 + len(name)) // 2]
            if name[cut + 1 :] == f"{label}/{label}":
                diagonals.setdefault(name[:cut], []).append(label)
            cut = name.find("/", cut + 1)
    return {
        name: labels
        for name, labels in diagonals.items()
        if len(labels) > 1 and all(f"{name}/{a}/{b}" in names for a in labels for b in labels)
    }


def without_matrices(values: dict[str, Any]) -> dict[str, Any]:
    cells = {f"{name}/{a}/{b}" for name, labels in matrices(values).items() for a in labels for b in labels}
    return {name: value for name, value in values.items() if name not in cells}
