"""Our metrics beside torchmetrics with its defaults, and how AUC grows to ten million scores.

Run: python benchmarks/metrics.py
"""

import argparse
import math
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from abreast import metrics


def seconds(work):
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


def compare(title, ours, theirs, rounds, calls=1):
    """The two take turns, so that a change in the machine's load hits both. They must agree on the value."""
    times = []
    for _ in range(rounds + 1):
        (mine, value), (other, expected) = seconds(ours), seconds(theirs)
        assert math.isclose(value, expected, abs_tol=1e-5), (title, value, expected)
        times.append((mine / calls, other / calls))
    mine, other = (statistics.median(column) for column in zip(*times[1:], strict=True))
    ratios = sorted(b / a for a, b in times[1:])
    spread = f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
    print(f"| {title} | {mine * 1e3:.3f} ms | {other * 1e3:.3f} ms | {spread} |", flush=True)


def feeding(make, preds, target, calls=1):
    def work():
        metric = make()
        for _ in range(calls):
            metric.update(preds, target)
        return float(metric.compute())

    return work


def binary_problem(count):
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(count, generator=generator)
    return scores, (torch.rand(count, generator=generator) < scores).long()


def beside_torchmetrics(rounds):
    from torchmetrics import classification as peer

    torch.manual_seed(0)
    batch, scores, calls = (torch.randn(256, 10), torch.randint(10, (256,))), binary_problem(1_000_000), 500
    print("| Work | abreast | torchmetrics | Times as fast: median (range) |\n| --- | --- | --- | --- |")
    for title, ours, theirs in [
        ("F1", metrics.F1, lambda: peer.MulticlassF1Score(10)),
        ("Accuracy", metrics.Accuracy, lambda: peer.MulticlassAccuracy(10, average="micro")),
    ]:
        title = f"{title} update, 256 x 10 logits"
        compare(title, feeding(ours, *batch, calls), feeding(theirs, *batch, calls), rounds, calls)
    for title, ours, theirs in [
        ("AUC", metrics.AUC, peer.BinaryAUROC),
        ("Average precision", metrics.AveragePrecision, peer.BinaryAveragePrecision),
    ]:
        compare(f"{title} of a million scores", feeding(ours, *scores), feeding(theirs, *scores), rounds)


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def cost(kind, count):
    """Seconds and extra peak bytes. It needs a fresh process, in which no freed memory waits to be used again."""
    scores, target = binary_problem(count)

    def auc():
        metric = metrics.AUC()
        for batch in zip(scores.split(50_000), target.split(50_000), strict=True):
            metric.update(*batch)
        return metric.compute()

    work = auc if kind == "auc" else scores.sort
    feeding(metrics.AUC, scores[:100], target[:100])()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident("VmRSS")
    first = seconds(work)[0]
    peak = resident("VmHWM") - before
    return statistics.median([first, seconds(work)[0], seconds(work)[0]]), peak


def growth():
    print("\n| Scores | AUC | Its peak memory | torch.sort | Its peak memory |\n| --- | --- | --- | --- | --- |")
    for count in (1_000_000, 10_000_000):
        cells = []
        for kind in ("auc", "sort"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                duration, peak = process.submit(cost, kind, count).result()
            cells += [f"{duration * 1e3:.0f} ms", f"{peak / 2**20:.0f} MiB"]
        print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    beside_torchmetrics(parser.parse_args().rounds)
    if Path("/proc/self/clear_refs").exists():
        growth()
    else:
        print("\nThe growth of memory is measured on Linux only.")
