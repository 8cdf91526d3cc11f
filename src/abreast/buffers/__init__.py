"""Buffers follow the step: every piece starts from the same ones, and their results are merged afterwards.

`snapshot` follows them through one pass, in `groups` and by the rules in `merging`. `resizing` handles those that
appear or change their shape, `frozen` finds the frozen parameters that a step writes to, `constants` the large buffers
that it leaves alone, and `layout` lists what is followed. `marks` finds the Python values that record a write, and
`copies` warns of writes that are lost.
"""

from abreast.buffers.evaluating import EvaluatedBuffers
from abreast.buffers.following import Buffers
from abreast.buffers.layout import shared_buffers
from abreast.buffers.saving import BuiltShapes
from abreast.buffers.slots import Slot
from abreast.buffers.snapshot import BufferSnapshot

__all__ = ["BufferSnapshot", "Buffers", "BuiltShapes", "EvaluatedBuffers", "Slot", "shared_buffers"]
