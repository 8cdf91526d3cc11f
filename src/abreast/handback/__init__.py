"""Giving the caller what its workers made of its objects, as if the call had run in its own process."""

from abreast.handback.receiving import receive
from abreast.handback.sending import Reply, Sender, request_notes

__all__ = ["Reply", "Sender", "receive", "request_notes"]
