"""Collective communication: `World`, implemented once on top of interchangeable transports.

A call goes from `world` through `dispatch` (containers, argument checks), `collectives` (shapes and dtypes) and
`primitives` (padding) to a `Transport`. A `Channel` orders the calls and records them for the `watchdog`.
`stalls` notices a rank that is stuck outside them.
"""

from abreast import _torch  # noqa: F401 (refuses a torch that lacks what the imports below need)
from abreast.comm.channel import Handle, Tape
from abreast.comm.context import current, set_current, taking_part, using
from abreast.comm.lifecycle import (
    abort,
    alone,
    announce_finished,
    check_device_results,
    close,
    connect,
    is_broken,
    set_timeout,
    transport_name,
    watched,
)
from abreast.comm.stalls import watching
from abreast.comm.threads import shares_process, taking_turns
from abreast.comm.transport import Transport
from abreast.comm.world import World, overlaps, sum_in_order, sum_in_place, summable

__all__ = [
    "Handle",
    "Tape",
    "Transport",
    "World",
    "abort",
    "alone",
    "announce_finished",
    "check_device_results",
    "close",
    "connect",
    "current",
    "is_broken",
    "overlaps",
    "set_current",
    "set_timeout",
    "shares_process",
    "sum_in_order",
    "sum_in_place",
    "summable",
    "taking_part",
    "taking_turns",
    "transport_name",
    "using",
    "watched",
    "watching",
]
