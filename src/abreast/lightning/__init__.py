"""Runs a LightningModule through abreast's public interface. It never imports Lightning.

Lightning calls a step once per batch, and abreast once per piece, on several ranks, and perhaps again. So what a step
does besides computing its loss is recorded and taken back (recording.py). After the batch the ranks exchange their
records, join them into what one call on the whole batch would have done (joining.py), and all apply that (session.py).
Every rank's module thus has the lists, metrics and logs of Lightning on one device, and its hooks run unchanged.
"""

from abreast.lightning.trainer import from_lightning

__all__ = ["from_lightning"]
