"""The table of hyperparameters, with a column for each run."""

from __future__ import annotations

from abreast.report.charts import text
from abreast.report.parts import Runs, left_out, union

MAX_ROWS = 1000
MAX_OPEN_ROWS = 12  # more than these are folded away, unless they differ
MAX_CHANGES = 4  # of one value in one run

Changes = list[tuple[int, object]]


def hyperparameters(runs: Runs) -> str:
    """Those that differ between the runs, or that a resume has changed, come first and are marked."""
    logs = {index: log for index, log in enumerate(runs.values()) if log.hyperparameters}
    if not logs:
        return ""
    different: dict[str, dict[int, Changes]] = {}
    same: dict[str, dict[int, Changes]] = {}
    for name in union(log.hyperparameters for log in logs.values()):
        cells = {index: _changes(log.hyperparameters.get(name, {})) for index, log in logs.items()}
        kinds = {tuple(_identity(value) for _, value in changes) for changes in cells.values()}
        differs = len(kinds) > 1 or any(len(changes) > 1 for changes in cells.values())
        (different if differs else same)[name] = cells
    names = list(runs)
    head = "".join(f'<th class="r{i} c{i % 8}">{text(names[i]) if len(runs) > 1 else "value"}</th>' for i in logs)

    def table(rows: list[str]) -> str:
        return f'<div class="card"><table class="settings"><tr><th>name</th>{head}</tr>{"".join(rows)}</table></div>'

    marked = [_row(name, different[name], differs=True) for name in list(different)[:MAX_ROWS]]
    plain = [_row(name, same[name], differs=False) for name in list(same)[: MAX_ROWS - len(marked)]]
    if len(marked) + len(plain) <= MAX_OPEN_ROWS:
        body = table(marked + plain)
    else:
        title = "The same in all runs" if len(logs) > 1 else "Unchanged" if marked else "Show all"
        body = table(marked) if marked else ""
        body += f"<details><summary>{title} ({len(plain):,})</summary>{table(plain)}</details>" if plain else ""
    total = len(different) + len(same)
    note = f" <small>{len(different):,} of {total:,} differ</small>" if different or len(logs) > 1 else ""
    return f"<h2>Hyperparameters{note}</h2>{body}{''.join(left_out(total - MAX_ROWS, 'hyperparameters'))}"


def _identity(value: object) -> object:
    """1 equals 1.0, but neither equals True or "1"."""
    return value if type(value) in (int, float) else repr(value)


def _changes(by_step: dict[int, object]) -> Changes:
    changes: Changes = []
    for step, value in sorted(by_step.items()):
        if not changes or _identity(changes[-1][1]) != _identity(value):
            changes.append((step, value))
    return changes


def _row(name: str, cells: dict[int, Changes], differs: bool) -> str:
    # Beside a number, text gets quotes, since "0.1" and 0.1 would look alike.
    mixed = len({isinstance(value, str) for changes in cells.values() for _, value in changes}) > 1
    row = f"<td><mark>{text(name)}</mark></td>" if differs else f"<td>{text(name)}</td>"
    for index, changes in cells.items():
        shown = [(step, text(repr(value) if mixed or value == "" else value)) for step, value in changes]
        later = [f"<small>from step {step:,}: {value}</small>" for step, value in shown[1:]]
        if len(later) > MAX_CHANGES:
            later = [f"<small>{len(later) - MAX_CHANGES:,} more changes</small>", *later[-MAX_CHANGES:]]
        row += f'<td class="r{index}">{shown[0][1] if shown else "<small>not set</small>"}{"".join(later)}</td>'
    return f'<tr class="differs">{row}</tr>' if differs else f"<tr>{row}</tr>"
