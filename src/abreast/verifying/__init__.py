"""Checking that the user's own model and data give the same result on one process and on several."""

from abreast.verifying.comparing import verify
from abreast.verifying.verdict import Verdict

__all__ = ["Verdict", "verify"]
