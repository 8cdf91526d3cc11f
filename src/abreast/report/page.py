"""Builds the report: one self-contained HTML page without scripts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from abreast.callbacks.formatting import PHASES, duration, number, resources, short
from abreast.callbacks.loggers.jsonl import LOG_NAME
from abreast.history import headline, panels
from abreast.report.charts import Line, chart, text
from abreast.report.hyperparameters import hyperparameters
from abreast.report.media import images, texts
from abreast.report.parts import Runs, left_out, run_caption, section, union
from abreast.report.reading import Matrix, RunLog
from abreast.storage.paths import Location
from abreast.version import __version__

MAX_RUNS = 16
MAX_CHARTS = 36  # in a section
MAX_LINES = 6  # of one run in a chart
MAX_MATRICES = 6  # of one run
MAX_LABELS = 30
MAX_RANKS = 8
MAX_EVENTS = 12  # of one name in one run
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(logs: Sequence[RunLog]) -> str:
    runs = dict(zip(_names([log.path for log in logs]), logs, strict=True))
    title = text(next(iter(runs))) if len(runs) == 1 else f"{len(runs)} runs compared"
    style = files(__package__).joinpath("page.css").read_text("utf-8")
    style += "".join(f"body:has(#r{n}:not(:checked)) .r{n}{{display:none}}" for n in range(len(runs)))
    main, details = _curves(runs)
    sections = [
        _overview(runs),
        hyperparameters(runs),
        section("Results", main + _matrices(runs)),
        section("Images", images(runs)),
        section("Texts", texts(runs), wide=True),
        section("Time and events", _times(runs) + _events(runs), wide=True),
        *details,
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f'<meta name="viewport" content="width=device-width,initial-scale=1"><title>{title} - abreast</title>'
        f"<style>{style}</style></head><body><header><h1>{title}</h1><span>abreast {__version__}</span></header>"
        + "\n".join(sections)
        + "</body></html>\n"
    )


def _names(paths: list[Location]) -> list[str]:
    """The shortest path suffixes that distinguish the runs."""
    places = [Path(str(path.parent if path.name == LOG_NAME else path)) for path in (each.resolve() for each in paths)]
    for depth in range(1, max(len(place.parts) for place in places)):
        if len(set(names := ["/".join(place.parts[-depth:]) for place in places])) == len(names):
            return names
    return [str(place) for place in places]


def _overview(runs: Runs) -> str:
    known = panels(union(log.curves["history"] for log in runs.values()))
    columns = [column for name in headline(known) for column in known[name]]
    if len(columns) > 6:  # room is short, so validation goes first
        columns = sorted(columns, key=known.__contains__)[:6]
    head = "".join(f"<th>{text(name)}</th>" for name in ("steps", "epochs", "time", "samples/s", *columns))
    rows = []
    for index, (name, log) in enumerate(runs.items()):
        history = log.curves["history"]
        cells = [f"{log.step:,}", f"{log.epochs:,}", duration(log.seconds)]
        cells.append(short(log.samples / log.seconds) if log.seconds else "")
        cells += [number(history[c].values[-1]) if c in history and history[c].values else "" for c in columns]
        box = f'<input type="checkbox" id="r{index}" checked{" hidden" if len(runs) == 1 else ""}>'
        note = f'<small class="warn">{text(damage(log))}</small>' if log.damaged else ""
        rows.append(
            f'<tr class="c{index % 8}"><td class="words"><label>{box}{text(name)}</label>'
            f'<span class="pill{" good" if log.status in ("finished", "stopped") else ""}">{text(log.status)}</span>'
            f"<small>{text(log.plan)}</small>{note}</td>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        )
    return f'<div class="card"><table><tr><th class="words">run</th>{head}</tr>{"".join(rows)}</table></div>'


def damage(log: RunLog) -> str:
    first = ", ".join(map(str, log.damaged[:5])) + (", ..." if len(log.damaged) > 5 else "")
    return f"Lines of {log.path.name} that are not valid records were left out: {first} ({len(log.damaged):,} in all)."


def _curves(runs: Runs) -> tuple[list[str], list[str]]:
    """The main charts, and folded sections for values per class, gradient norms and the like."""
    main: list[str] = []
    details = []
    for group in union([("history", "step"), *(log.curves for log in runs.values())])[:12]:
        names = union([name for name, curve in log.curves[group].items() if curve.steps] for log in runs.values())
        known = panels(names) if group == "history" else {name: [name] for name in names}
        first = list(known) if group == "step" else headline(known) if group == "history" else []
        main += _charts(runs, group, {name: known.pop(name) for name in first})
        if known:
            title = {"history": "Values with sub-names", "grad_norm": "Gradient norms"}.get(group, text(group))
            cards = f'<div class="cards">{"".join(_charts(runs, group, known))}</div>'
            details.append(f"<details><summary>{title} ({len(known):,})</summary>{cards}</details>")
    return main, details


def _charts(runs: Runs, group: str, known: dict[str, list[str]]) -> list[str]:
    cards: list[str] = []
    for title, columns in list(known.items())[:MAX_CHARTS]:
        lines = []
        for index, (name, log) in enumerate(runs.items()):
            events = _chosen_events(log) if group == "step" and not cards else []  # marked on the first chart only
            marks = [(step, event) for step, event, _ in events if event != "checkpoint"]
            for place, column in enumerate(columns[:MAX_LINES]):
                if not (curve := log.curves[group].get(column)) or not curve.steps:
                    continue
                # Among runs, colour tells the run and dashes the column; the last column, validation's, is solid.
                style = f"c{index % 8} d{(min(len(columns), MAX_LINES) - 1 - place + 2 * (index // 8)) % 4}"
                label = f"{name} {column}" if len(columns) > 1 else name
                if len(runs) == 1:
                    style, label = f"c{place}", column
                lines.append(Line(label, curve, f"r{index} {style}", marks))
        rate = title == "lr" or title.startswith("lr/")
        cards.append(chart(f"{title} per step" if group == "step" else title, lines, logarithmic=not rate))
    return cards + left_out(len(known) - MAX_CHARTS, "curves")


def _matrices(runs: Runs) -> list[str]:
    cards = []
    for index, (name, log) in enumerate(runs.items()):
        # Where validation has the same matrix, training's tells little.
        titles = [title for title in log.matrices if f"val_{title}" not in log.matrices]
        for title in titles[:MAX_MATRICES]:
            matrix = log.matrices[title]
            caption = run_caption(runs, name, text(title), f"step {matrix.step:,}")
            body = _grid(matrix) if len(matrix.labels) <= MAX_LABELS else _worst_cells(matrix)
            broad = " broad" if 14 < len(matrix.labels) <= MAX_LABELS else ""
            cards.append(f'<figure class="card r{index} c{index % 8}{broad}">{caption}{body}</figure>')
        cards += left_out(len(titles) - MAX_MATRICES, "matrices")
    return cards


def _grid(matrix: Matrix) -> str:
    labels = [f'<th title="{text(label)}">{text(label)}</th>' for label in matrix.labels]
    rows = []
    for label, row in zip(labels, matrix.rows, strict=True):
        total = sum(map(abs, row))
        cells = []
        for value in row:
            shade = math.sqrt(abs(value) / total) if 0 < total < math.inf else 0  # rare mistakes must show too
            figure = f"{value:.2f}".removeprefix("0") if 0 < value < 1 else short(value)
            attributes = f' style="--shade:{shade:.0%}"' + (' class="deep"' if shade > 0.65 else "")
            cells.append(f"<td{attributes}>{figure}</td>" if value else "<td></td>")
        rows.append(f"<tr>{label}{''.join(cells)}</tr>")
    table = f'<table class="matrix"><tr><th></th>{"".join(labels)}</tr>{"".join(rows)}</table>'
    return table + '<p class="note">Rows are true classes, columns predicted ones.</p>'


def _worst_cells(matrix: Matrix) -> str:
    cells = ((v, a, b) for a, row in enumerate(matrix.rows) for b, v in enumerate(row) if a != b and v > 0)
    rows = "".join(
        f"<tr><td>{text(matrix.labels[a])}</td><td>{text(matrix.labels[b])}</td><td>{number(value)}</td></tr>"
        for value, a, b in sorted(cells, key=lambda cell: -cell[0])[:10]
    )
    note = f'<p class="note">The most frequent mistakes among {len(matrix.labels):,} classes.</p>'
    return f"<table><tr><th>true</th><th>predicted</th><th>value</th></tr>{rows}</table>{note}"


def _times(runs: Runs) -> list[str]:
    cards = []
    for index, (name, log) in enumerate(runs.items()):
        if not log.summaries:
            continue
        last = log.summaries[-1]
        ranks = last["ranks"]
        overall = {
            phase: sum(rank[phase] / len(fit["ranks"]) for fit in log.summaries for rank in fit["ranks"])
            for phase in PHASES
        }
        total = sum(overall.values())
        body = _bar("", overall) + '<ul class="legend">'
        body += "".join(
            f'<li class="{phase}"><i></i>{phase}<b>{seconds / total:.0%}</b></li>'
            for phase, seconds in overall.items()
            if seconds > 0.005 * total
        )
        body += "</ul>"
        if len(log.summaries) > 1:
            body += f'<p class="note">Over {len(log.summaries):,} fits. The last one:</p>'
        shown = sorted({*range(min(len(ranks), MAX_RANKS)), last["slowest_rank"]}) if len(ranks) > 1 else []
        body += "".join(_bar(f"rank {rank}", ranks[rank]) for rank in shown)
        body += f'<p class="note">{resources(last).replace("peak", "Peak", 1)}.</p>'
        if last["advice"]:
            body += f'<p class="advice">{text(last["advice"])}</p>'
        caption = run_caption(runs, name, "where the time went", duration(total))
        cards.append(f'<figure class="card r{index}">{caption}{body}</figure>')
    return cards


def _bar(label: str, seconds: dict[str, float]) -> str:
    total = sum(seconds.values())
    parts = "".join(
        f'<span class="{phase}" style="width:{value / total:.2%}" title="{phase}: {duration(value)}"></span>'
        for phase, value in seconds.items()
        if value
    )
    return f'<div class="split">{label and f"<small>{label}</small>"}<div>{parts}</div></div>'


def _chosen_events(log: RunLog) -> list[tuple[int, str, str]]:
    """The first and the last few of each name, and of checkpoints only the last."""
    totals, seen = Counter(name for _, name, _ in log.events), Counter[str]()
    chosen = []
    for event in log.events:
        name = event[1]
        seen[name] += 1
        from_edge = min(seen[name] - 1, totals[name] - seen[name])
        if seen[name] == totals[name] or (name != "checkpoint" and from_edge < MAX_EVENTS // 2):
            chosen.append(event)
    return chosen[-10 * MAX_EVENTS :]


def _events(runs: Runs) -> list[str]:
    cards = []
    for index, (name, log) in enumerate(runs.items()):
        if not log.events:
            continue
        chosen = _chosen_events(log)
        tally = ", ".join(f"{text(event)}: {n:,}" for event, n in Counter(e[1] for e in log.events).most_common(8))
        rows = "".join(
            f'<tr><td>{step:,}</td><td class="words"><span class="pill">{text(event)}</span></td>'
            f'<td class="words">{text(message)}</td></tr>'
            for step, event, message in chosen
        )
        table = f'<table><tr><th>step</th><th class="words">event</th><th></th></tr>{rows}</table>'
        rest = "".join(left_out(len(log.events) - len(chosen), "events"))
        caption = run_caption(runs, name, "events", tally)
        cards.append(f'<figure class="card r{index}">{caption}{table}{rest}</figure>')
    return cards
