"""A job whose pods may be replaced. It also runs as it is: python train.py RUN_DIR."""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import abreast

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
trainer = abreast.Trainer(
    model,
    torch.optim.AdamW(model.parameters(), lr=3e-3),
    lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    run_dir=sys.argv[1],  # a URL such as s3://my-bucket/runs/digits, since a pod's disk goes with the pod
)
# With resume=True a first start begins the run, and every later one continues it.
trainer.fit(DataLoader(TensorDataset(pixels.float() / 16, labels), 64, shuffle=True), epochs=10, resume=True)
