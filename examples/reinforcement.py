"""Deep Q-learning finds the way through a maze, from a replay buffer, in a hand-written loop on two processes."""

import copy
import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import abreast

MAZE = ["...#G", ".#.#.", ".#...", ".###.", "S#..."]
SHORTEST = 12
CELLS = [(row, column) for row, line in enumerate(MAZE) for column, mark in enumerate(line) if mark != "#"]
START, GOAL = CELLS.index((4, 0)), CELLS.index((0, 4))
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]


def move(state, action):
    """The next state. A move into a wall goes nowhere."""
    cell = tuple(place + change for place, change in zip(CELLS[state], MOVES[action], strict=True))
    return CELLS.index(cell) if cell in CELLS else state


@torch.no_grad()
def best_action(network, state):
    return int(network(torch.tensor(state, device=abreast.world().device)).argmax())


def step(networks, batch):
    state, action, reward, following, done = batch
    value = networks["online"](state).gather(1, action[:, None])[:, 0]
    with torch.no_grad():
        future = networks["target"](following).amax(1) * ~done
    return F.mse_loss(value, reward + 0.9 * future)


def train():
    torch.manual_seed(0)
    online = nn.Sequential(nn.Embedding(len(CELLS), 32), nn.Tanh(), nn.Linear(32, len(MOVES)))
    networks = {"online": online, "target": copy.deepcopy(online).requires_grad_(False)}
    engine = abreast.Engine(networks, torch.optim.Adam(online.parameters(), lr=1e-2), step)

    # Every process plays the same games, so all of them hold the same buffer and draw the same batches.
    chance, replay, state = random.Random(0), deque(maxlen=2000), START
    for turn in range(1000):
        action = chance.randrange(len(MOVES)) if chance.random() > turn / 1000 else best_action(online, state)
        following = move(state, action)
        done = following == GOAL
        replay.append((state, action, torch.tensor(float(done)), following, done))
        state = chance.randrange(len(CELLS)) if done or turn % 10 == 0 else following

        if len(replay) >= 200:
            engine.update(default_collate(chance.sample(replay, 64)))
            if engine.step % 25 == 0:
                networks["target"].load_state_dict(online.state_dict())
    engine.close()
    return online.cpu()


network = abreast.launch(train, devices=["cpu", "cpu"])[0]

path = [START]
while path[-1] != GOAL and len(path) < 50:
    path.append(move(path[-1], best_action(network, path[-1])))
print(f"The agent takes {len(path) - 1} moves. The shortest way takes {SHORTEST}.")
assert path[-1] == GOAL and len(path) - 1 == SHORTEST
