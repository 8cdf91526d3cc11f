"""The checkpoint format (docs/checkpoint-format.md), and writing, finding and reading checkpoints.

A snapshot is `{"step": int, "epoch": int, "weights": the model's state dict, "state": all other state dicts}`.

To save one, `writing.Writer` splits it into JSON and tensors (`encoding`), copies the tensors to the CPU (`staging`),
writes the files (`tensorfile`, `manifest`) in a thread, and commits them with a rename (`folder`).
To load one, `folder` picks the newest that passes its checksums, and `reading` rebuilds the snapshot (`decoding`).
"""
