"""Two encoders learn to match the top of a handwritten digit with its bottom, as CLIP matches pictures with text.

Every sample of the batch is a negative for every other, whichever process holds it, and the gradient is that of one
device: `all_gather` is differentiable.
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


def step(model, batch):
    tops, bottoms = batch
    all_bottoms = abreast.world().all_gather(F.normalize(model.bottom(bottoms)))
    logits = F.normalize(model.top(tops)) @ all_bottoms.T * model.log_scale.exp()
    # This process holds a piece of the batch, and its own bottoms start at the piece's offset.
    partners = abreast.position().offset + torch.arange(len(tops), device=logits.device)
    return abreast.Output(F.cross_entropy(logits, partners), preds=logits.argmax(1), target=partners)


model = Matcher()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
trainer = abreast.Trainer(
    model, optimizer, step, devices=["cpu", "cpu"], metrics={"matched": abreast.metrics.Accuracy()}
)
history = trainer.fit(DataLoader(train, 128, shuffle=True), DataLoader(held_out, 32), epochs=20)
print(f"Held-out tops that find their own bottom among 32: {history[-1]['val_matched']:.1%} (chance is 3.1%)")
assert history[-1]["val_matched"] > 0.4
