"""What the sections of the report have in common."""

from __future__ import annotations

from collections.abc import Iterable

from abreast.report.charts import text
from abreast.report.reading import RunLog

Runs = dict[str, RunLog]


def section(title: str, cards: list[str], wide: bool = False) -> str:
    return f'<h2>{title}</h2><div class="{"cards wide" if wide else "cards"}">{"".join(cards)}</div>' if cards else ""


def run_caption(runs: Runs, name: str, title: str, note: str) -> str:
    return f"<figcaption>{f'{text(name)}: ' if len(runs) > 1 else ''}{title}<small>{note}</small></figcaption>"


def left_out(count: int, what: str) -> list[str]:
    return [f'<p class="note">More {what} in the log: {count:,}.</p>'] if count > 0 else []


def union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))
