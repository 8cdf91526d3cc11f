"""The checkpoint format (docs/checkpoint-format.md), and writing, finding and reading checkpoints.

A snapshot is `{"step": int, "epoch": int, "weights": the model's state dict, "state": all other state dicts}`.

To save one, `writing.Writer` splits it into JSON and tensors (`encoding`), and copies the tensors (`staging`).
A thread (`write`) then writes the files (`layout`, `archive`), and commits them with a manifest (`store`).
To load one, `resuming` picks the newest that passes its checksums, and `reading` rebuilds the snapshot (`decoding`).
"""
