"""Checking that the user's own model and data give the same result on one process and on several."""

from abreast.verify.compare import verify
from abreast.verify.verdict import Verdict

__all__ = ["Verdict", "verify"]
