"""The parts of the engine: checking its options, running pieces, and deciding what to do with the gradient."""
