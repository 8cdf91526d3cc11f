"""Two encoders learn to match the top of a handwritten digit with its bottom, as CLIP matches pictures with text.

Every sample of the batch is a negative for every other, whichever piece holds it. `BatchLoss` gives the loss the whole
batch, so the gradient is that of one device with any number of processes and any `micro_batch_size`.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import abreast

torch.manual_seed(0)
pixels = torch.tensor(load_digits().data, dtype=torch.float32) / 16
train, held_out = random_split(TensorDataset(pixels[:, :32], pixels[:, 32:]), [1477, 320])


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = (nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 32)) for _ in range(2))
        self.log_scale = nn.Parameter(torch.tensor(2.0))  # a learned temperature

    def loss(self, tops, bottoms):
        logits = F.normalize(tops) @ F.normalize(bottoms).T * self.log_scale.exp()
        partners = torch.arange(len(tops), device=logits.device)
        return abreast.Output(F.cross_entropy(logits, partners), preds=logits.argmax(1), target=partners)


def step(model, batch):
    return abreast.BatchLoss(model.loss, model.top(batch[0]), model.bottom(batch[1]))


model = Matcher()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
metrics = {"matched": abreast.metrics.Accuracy()}
trainer = abreast.Trainer(model, optimizer, step, devices=["cpu", "cpu"], micro_batch_size=32, metrics=metrics)
history = trainer.fit(DataLoader(train, 128, shuffle=True), DataLoader(held_out, 32), epochs=20)
print(f"Held-out tops that find their own bottom among 32: {history[-1]['val_matched']:.1%} (chance is 3.1%)")
assert history[-1]["val_matched"] > 0.4
