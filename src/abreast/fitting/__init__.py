"""The parts of the Trainer: what runs on each rank, and what travels between the ranks and the caller."""
