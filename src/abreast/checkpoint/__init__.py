"""The checkpoint format (docs/checkpoint-format.md), and writing, finding and reading checkpoints.

A snapshot is `{"step": int, "epoch": int, "weights": {plain key: tensor}, "state": whatever state_dicts hold}`.
"""
