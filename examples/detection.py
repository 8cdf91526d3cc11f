"""A small detector finds up to three squares in noise, with a set loss in the manner of DETR.

The loss has three normalisers: the class term is divided by the sum of its class weights, the box term by the number of
boxes, and the count term by the number of pictures. No single `weight` fits them all, so the step returns a
`BatchLoss`, and `criterion` stays as it would be written for one device.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast

torch.manual_seed(0)
SIZE, QUERIES = 16, 4


def picture():
    """An image, and the centre of each square in it. A quarter of the image holds one square at most."""
    image = 0.2 * torch.randn(1, SIZE, SIZE)
    quarters = torch.tensor([[0, 0], [0, 8], [8, 0], [8, 8]])[torch.randperm(4)[: torch.randint(4, ())]]
    corners = quarters + torch.randint(6, quarters.shape)
    for row, column in corners:
        image[0, row : row + 3, column : column + 3] += 1
    return image, (corners + 1.5) / SIZE


def collate(samples):
    images, centres = zip(*samples, strict=True)
    return torch.stack(images), list(centres)


def match(found, wanted):
    """For each wanted centre, the query that finds it in the cheapest assignment."""
    cost = torch.cdist(wanted, found.detach(), p=1).tolist()
    options = itertools.permutations(range(QUERIES), len(wanted))
    return list(min(options, key=lambda queries: sum(row[query] for row, query in zip(cost, queries, strict=True))))


def criterion(logits, centres, targets):
    labels, distance = torch.zeros(logits.shape[:2], dtype=torch.long, device=logits.device), 0
    for index, wanted in enumerate(targets):
        queries = match(centres[index], wanted)
        labels[index, queries] = 1
        distance = distance + (centres[index, queries] - wanted).abs().sum()
    classes = F.cross_entropy(logits.transpose(1, 2), labels, weight=logits.new_tensor([0.5, 1.0]))
    boxes = distance / labels.sum().clamp(min=1)
    count = (logits.softmax(2)[..., 1].sum(1) - labels.sum(1)).square().mean()
    logs = {"pixels_off": boxes * SIZE, "counted": (logits.argmax(2).sum(1) == labels.sum(1)).float().mean()}
    return abreast.Output(classes + 5 * boxes + 0.1 * count, logs=logs)


def step(model, batch):
    images, targets = batch
    queries = model(images).view(-1, QUERIES, 4)
    return abreast.BatchLoss(criterion, queries[..., :2], queries[..., 2:].sigmoid(), targets)


model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(4 * SIZE**2, 4 * QUERIES))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
train = DataLoader([picture() for _ in range(768)], 32, shuffle=True, collate_fn=collate)
held_out = DataLoader([picture() for _ in range(128)], 32, collate_fn=collate)
trainer = abreast.Trainer(model, optimizer, step, devices=["cpu", "cpu"], micro_batch_size=8)
last = trainer.fit(train, held_out, epochs=3)[-1]
print(f"Held-out pictures: {last['val_counted']:.0%} counted right, centres {last['val_pixels_off']:.1f} pixels off")
assert last["val_counted"] > 0.8 and last["val_pixels_off"] < 2.5
