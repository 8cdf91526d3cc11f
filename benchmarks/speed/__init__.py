"""Speed beside hand-written PyTorch and the other training libraries. Run `python -m benchmarks.speed --help`."""
