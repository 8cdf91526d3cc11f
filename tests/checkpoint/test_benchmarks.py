"""Short forms of the chaos and soak scripts."""

import sys
from pathlib import Path

import pytest

from tests.support.processes import run

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.backend
def test_a_run_that_is_killed_at_random_moments_ends_with_the_unbroken_runs_weights():
    printed = run([sys.executable, BENCHMARKS / "chaos.py", "--kills", "5"], timeout=220).stdout
    kills = next(line for line in printed.splitlines() if line.startswith("kills:"))
    assert all(kind in kills for kind in ("worker", "launcher", " save ", "step"))


@pytest.mark.backend
def test_a_long_run_leaks_nothing():
    run([sys.executable, BENCHMARKS / "soak.py", "--steps", "2000"], timeout=220)
