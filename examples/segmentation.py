"""A network finds bright discs and dark squares in noise. It is trained with a soft Dice loss and scored with Dice."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.metrics import Dice, IoU

torch.manual_seed(0)
CLASSES = ["background", "disc", "square"]


def pictures(count, size=24):
    grid = torch.stack(torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij"))
    to_disc, to_square = grid - size * torch.rand(2, count, 2, 1, 1)
    masks = torch.where(to_disc.norm(dim=1) < 6, 1, torch.where(to_square.abs().amax(1) < 5, 2, 0))
    brightness = torch.tensor([0.0, 1.0, -1.0])[masks]
    return TensorDataset((brightness + 0.6 * torch.randn_like(brightness))[:, None], masks)


def step(model, batch):
    images, masks = batch
    logits = model(images)
    chances, truth = logits.softmax(1), F.one_hot(masks, len(CLASSES)).movedim(-1, 1)
    # Dice per picture keeps the loss a mean over samples. Over the whole batch it would need a BatchLoss.
    dice = (2 * (chances * truth).sum((2, 3)) + 1) / ((chances + truth).sum((2, 3)) + 1)
    return abreast.Output(F.cross_entropy(logits, masks) + 1 - dice.mean(), preds=logits, target=masks)


model = nn.Sequential(
    *(nn.Conv2d(1, 8, 5, padding=2), nn.BatchNorm2d(8), nn.ReLU()),
    *(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, len(CLASSES), 1)),
)
model = abreast.sync_batchnorm(model)  # statistics of the whole batch, as on one device
metrics = {"dice": Dice(average=None, names=CLASSES), "iou": IoU(class_weights=[0, 1, 1])}
trainer = abreast.Trainer(
    model, torch.optim.Adam(model.parameters(), lr=1e-2), step, devices=["cpu", "cpu"], metrics=metrics
)
last = trainer.fit(DataLoader(pictures(250), 16, shuffle=True), DataLoader(pictures(75), 32), epochs=8)[-1]
print(f"Held-out Dice: discs {last['val_dice/disc']:.3f}, squares {last['val_dice/square']:.3f}")
assert min(last["val_dice/disc"], last["val_dice/square"]) > 0.85
