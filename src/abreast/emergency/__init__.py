"""The emergency checkpoint: after a failure, a rank that is left saves the last finished step.

`survivor` does it on each rank. The Engine takes back the unfinished batch, `rewind` what the user's hooks did
since, and `election` decides which rank writes.
"""

from abreast.emergency.election import Destination
from abreast.emergency.survivor import Survivor

__all__ = ["Destination", "Survivor"]
