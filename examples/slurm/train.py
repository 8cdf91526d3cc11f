"""A job that outlasts Slurm's time limit. It also runs as it is: python train.py RUN_DIR [EPOCHS]."""

import signal
import sys

# Slurm's warning can come while the imports below are still running. Blocked, it waits for `fit`.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from sklearn.datasets import load_digits  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset, random_split  # noqa: E402

import abreast  # noqa: E402

run_dir, epochs = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 30

torch.manual_seed(0)  # every rank, and every start of the job, must make the same split
pixels, labels = load_digits(return_X_y=True)
train, val = random_split(TensorDataset(torch.tensor(pixels).float() / 16, torch.tensor(labels)), [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))


def step(model, batch):
    x, y = batch
    logits = model(x)
    return abreast.Output(F.cross_entropy(logits, y), preds=logits, target=y)


trainer = abreast.Trainer(
    model,
    torch.optim.AdamW(model.parameters(), lr=3e-3),
    step,
    micro_batch_size=16,  # so that dropout does not depend on the number of tasks
    metrics={"accuracy": abreast.metrics.Accuracy()},
    callbacks=[abreast.callbacks.Checkpoint(every=20, keep=2)],
    run_dir=run_dir,
)
history = trainer.fit(DataLoader(train, 64, shuffle=True), DataLoader(val, 64), epochs=epochs, resume=True)
abreast.world().print(f"Held-out accuracy: {history[-1]['val_accuracy']:.3f}")
