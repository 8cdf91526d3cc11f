"""All that the rest of a run depends on, and its one serialisation."""

from abreast.state.live import TrainState

__all__ = ["TrainState"]
