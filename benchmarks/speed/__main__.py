import argparse
import importlib.util
import platform

import torch

from benchmarks.speed import costs, sides, works
from benchmarks.speed.batch_loss import batch_loss
from benchmarks.speed.bitwise import bitwise
from benchmarks.speed.limit import limit
from benchmarks.speed.race import race, race_in_pair, show
from benchmarks.speed.tokens import tokens

COSTS = {
    "tokens": tokens,
    "limit": limit,
    "start-up": costs.start_up,
    "memory": costs.memory,
    "growth": costs.growth,
    "waste": costs.waste,
    "batch-loss": batch_loss,
    "bitwise": bitwise,
}
SLOW = {"tokens", "limit", "bitwise"}
PACKAGES = {"Lightning": "lightning", "Fabric": "lightning", "Accelerate": "accelerate", "Ignite": "ignite"}

parser = argparse.ArgumentParser(description="Times whole fits, each side in turn, and prints ratios of speed.")
parser.add_argument("rows", nargs="*", help=f"by default all of: {', '.join([*works.ALONE, *works.PAIR, *COSTS])}")
parser.add_argument("--gpu", action="store_true", help="run the rows for one CUDA device instead")
parser.add_argument("--rounds", type=int, help="how often each side runs (by default 21, 5 or 3)")
parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
arguments = parser.parse_args()
known = [*works.GPU] if arguments.gpu else [*works.ALONE, *works.PAIR, *COSTS]
if strangers := set(arguments.rows) - set(known):
    parser.error(f"unknown rows {sorted(strangers)}; choose from {known}")
if arguments.gpu and not torch.cuda.is_available():
    parser.error("--gpu needs a CUDA device, and torch sees none")

peers = {}
for name in () if arguments.no_peers else ("Lightning", "Accelerate") if arguments.gpu else sides.PEERS:
    if importlib.util.find_spec(PACKAGES[name]):
        peers[name] = sides.PEERS[name]
    else:
        print(f"{name} is not installed, so it is left out.")
print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if arguments.gpu else platform.machine()}")
for row in arguments.rows or known:
    rounds = arguments.rounds or (21 if "mlp" in row and not arguments.gpu else 3 if row in SLOW else 5)
    if row in COSTS:
        COSTS[row](rounds)
    elif row in works.PAIR:
        show(works.PAIR[row], race_in_pair(works.PAIR[row], sides.PAIR | peers, rounds))
    elif row in works.ALONE:
        show(works.ALONE[row], race(works.ALONE[row], sides.ALONE | peers, rounds))
    else:
        show(works.GPU[row], race(works.GPU[row], sides.GPU | peers, rounds, "cuda"))
