"""Checking that the user's own model and data give a plain loop's result, on one process and on several."""

from abreast.verify.check import verify
from abreast.verify.verdict import Verdict

__all__ = ["Verdict", "verify"]
