"""Two processes against the step with no exchange, in fits so long that setting up hardly counts."""

import dataclasses

from benchmarks.speed import sides, works
from benchmarks.speed.race import race_in_pair, ratio

STEPS = {"pair-wide": 300, "pair-transformer": 100}


def limit(rounds: int) -> None:
    print("\nLong fits on 2 processes: speed against the step with no exchange")
    for key, steps in STEPS.items():
        work = dataclasses.replace(works.PAIR[key], steps=steps)
        times = race_in_pair(work, {name: sides.PAIR[name] for name in ("no exchange", "abreast")}, rounds)
        print(f"  {work.title.partition(',')[0]:28}{ratio(*times.values())} x in {steps} steps", flush=True)
