"""A small convolutional network learns scikit-learn's handwritten digits, on two processes."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import abreast

torch.manual_seed(0)

# Data and model: plain PyTorch.
pixels, labels = load_digits(return_X_y=True)
images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
train, held_out = random_split(TensorDataset(images, torch.tensor(labels)), [0.8, 0.2])
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
)


# Training. A batch is 64 images on any devices, so devices="auto" (all your GPUs) gives the same result.
def step(model, batch):
    x, y = batch
    logits = model(x)
    return abreast.Output(F.cross_entropy(logits, y, label_smoothing=0.1), preds=logits, target=y)


optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
metrics = {"accuracy": abreast.metrics.Accuracy()}
trainer = abreast.Trainer(model, optimizer, step, devices=["cpu", "cpu"], metrics=metrics)
history = trainer.fit(DataLoader(train, 64, shuffle=True), DataLoader(held_out, 256), epochs=15)
print(f"Held-out accuracy: {history[-1]['val_accuracy']:.1%}")
assert history[-1]["val_accuracy"] >= 0.97
