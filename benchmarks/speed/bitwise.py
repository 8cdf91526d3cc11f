"""What the same bits on any number of processes cost."""

import dataclasses
from functools import partial

import abreast
from benchmarks.speed import sides, works
from benchmarks.speed.race import race, race_in_pair, ratio

PIECE = 8


def bitwise(rounds: int) -> None:
    print(f"\nbitwise=True on the 3M-parameter transformer, pieces of {PIECE} x 32 tokens: time against the default")
    for processes, transport in ((1, "auto"), (2, "shm"), (2, "torch")):
        ours = partial(sides.ours, micro_batch_size=PIECE, strategy=abreast.strategies.DDP(transport=transport))
        both, shown = {"default": ours, "bitwise": partial(ours, bitwise=True)}, []
        for pieces in (1, 4):
            work = dataclasses.replace(works.ALONE["transformer"], batch=PIECE * pieces * processes, steps=16 // pieces)
            times = (race if processes == 1 else race_in_pair)(work, both, rounds)
            shown.append(ratio(times["bitwise"], times["default"]))
        where = {"auto": "1 process", "shm": "2 in shared memory", "torch": "2 on gloo"}[transport]
        print(f"  {where:22}{shown[0]} x with one round, {shown[1]} x with four", flush=True)
