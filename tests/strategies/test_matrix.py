from pathlib import Path

import pytest

import abreast
from tests.strategies.matrix import CASES, REFUSALS, REFUSED, STRATEGIES, YES, assert_cell, run_cases, sharded_layer

FEATURES = pytest.mark.parametrize("feature", CASES)


def with_a_process_per_rank(folder):
    strategies = {"ddp": "ddp", "torch-ddp": "torch-ddp", "fsdp": abreast.strategies.FSDP(modules=sharded_layer)}
    return {name: run_cases(strategy, folder / name, timeout=100) for name, strategy in strategies.items()}


def with_two_threads_per_process(folder):
    return run_cases("ddp2", folder, devices=2, timeout=100)


@pytest.fixture(scope="module")
def on_processes(tmp_path_factory):
    return abreast.launch(with_a_process_per_rank, tmp_path_factory.mktemp("matrix"), devices=3, timeout=100)


@pytest.fixture(scope="module")
def on_nodes(tmp_path_factory):
    return abreast.launch(with_two_threads_per_process, tmp_path_factory.mktemp("matrix"), devices=2, timeout=100)


@FEATURES
@pytest.mark.parametrize("strategy", ["ddp", "torch-ddp", "fsdp"])
def test_three_processes(strategy, feature, on_processes):
    assert_cell(strategy, feature, [outcomes[strategy] for outcomes in on_processes])


@FEATURES
def test_three_threads(feature, tmp_path):
    assert_cell("dp", feature, run_cases("dp", tmp_path, [feature], devices=3, timeout=100))


@FEATURES
def test_two_processes_of_two_threads(feature, on_nodes):
    assert_cell("ddp2", feature, on_nodes)


def test_the_docs_show_this_matrix():
    lines = (Path(__file__).parents[2] / "docs/strategies.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip(' `"') for cell in line.strip("|").split("|")] for line in lines]
    start = rows.index(["", *CASES]) + 2
    assert rows[start : start + len(STRATEGIES)] == [
        [strategy, *(REFUSED if (strategy, feature) in REFUSALS else YES for feature in CASES)]
        for strategy in STRATEGIES
    ]
