"""How the agents of `abreast run` hear from each other: over TCP, each keeps sending its whole status.

A store would not do: a request to it never returns when the link is cut, and it ends with its host.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import socket
import threading
import time
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from abreast.errors import SetupError
from abreast.launcher.membership import Address, Status
from abreast.launcher.rendezvous import LOOPBACK

PERIOD = 0.1
RECONNECT_AFTER = 5.0
"""Seconds without an answer. TCP's own retries back off for minutes, so they would miss a link's return."""
LONGEST_LINE = 1 << 24


class Heard(NamedTuple):
    status: Status
    awake: float
    """When, by `Heartbeats.awake`."""
    time: float


class Heartbeats:
    """Answers whoever calls, and calls the addresses in `call`. Each connection has a thread."""

    def __init__(self, status: Status, listener: socket.socket | None) -> None:
        self.heard: dict[str, Heard] = {}
        """The last word of each agent, by its id."""
        self.refused: dict[Address, float] = {}
        """When a call was last made to an address, if its host said that nobody listens there."""
        self.host: str | None = None
        """The address by which other hosts reach this one, once one has."""
        self.awake = 0.0
        """A clock that skips this process's own stalls, so that they are not taken for the silence of others."""
        self._ticked = time.monotonic()
        self._listener, self._closed = listener, False
        self._wanted: Collection[Address] = ()
        self._callers: dict[Address, threading.Thread] = {}
        self._delivered: dict[str, bytes] = {}
        self._status, self._line = status, _encode(status)
        if listener is not None:
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def publish(self, status: Status) -> None:
        now = time.monotonic()
        self.awake, self._ticked = self.awake + min(now - self._ticked, 1.0), now
        if status != self._status:
            self._status, self._line = status, _encode(status)

    def call(self, addresses: Collection[Address]) -> None:
        self._wanted = addresses
        for address in addresses:
            if address not in self._callers or not self._callers[address].is_alive():
                self._callers[address] = threading.Thread(target=self._keep_calling, args=(address,), daemon=True)
                self._callers[address].start()

    def has_reached(self, agent: str) -> bool:
        """Whether that agent has read the status that was last published."""
        return self._delivered.get(agent) is self._line

    def close(self) -> None:
        self._closed = True
        if self._listener is not None:
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
            self._listener.close()

    def _accept(self, listener: socket.socket) -> None:
        while not self._closed:
            try:
                threading.Thread(target=self._talk, args=(listener.accept()[0], None), daemon=True).start()
            except OSError:
                time.sleep(PERIOD)

    def _keep_calling(self, address: Address) -> None:
        while address in self._wanted and not self._closed:
            called_at = time.monotonic()
            try:
                connection = socket.create_connection(address, RECONNECT_AFTER / 2)
            except OSError as error:
                if isinstance(error, ConnectionRefusedError):
                    self.refused[address] = called_at
                time.sleep(2 * PERIOD)
            else:
                self.refused.pop(address, None)
                self._talk(connection, address)
            time.sleep(PERIOD)

    def _talk(self, connection: socket.socket, called: Address | None) -> None:
        """The two sides take turns to send a line, which is empty if nothing has changed."""
        # Whatever is not an agent, such as a port scanner, is hung up on.
        with connection, connection.makefile("rb") as lines, contextlib.suppress(OSError, ValueError, TypeError):
            connection.settimeout(RECONNECT_AFTER if called else 4 * RECONNECT_AFTER)
            host, theirs, sent = _outside_address(connection.getpeername()[0]), None, b""
            if called:
                connection.sendall(sent := self._line)
            while not self._closed and (called is None or called in self._wanted):
                if (line := lines.readline(LONGEST_LINE)) != b"\n":
                    theirs = Status.from_json(json.loads(line))
                    theirs = replace(theirs, node=theirs.node._replace(host=host or theirs.node.host))
                if theirs is None or theirs.node.id == self._status.node.id:
                    return
                self.host = self.host or _outside_address(connection.getsockname()[0])
                self.heard[theirs.node.id] = Heard(theirs, self.awake, time.monotonic())
                if sent:
                    self._delivered[theirs.node.id] = sent
                if called:
                    time.sleep(PERIOD + len(self._wanted) / 200)  # limits the load on the leader of a large job
                before, sent = sent, self._line
                connection.sendall(b"\n" if sent is before else sent)


def _encode(status: Status) -> bytes:
    return f"{json.dumps(vars(status))}\n".encode()


def _outside_address(host: str) -> str | None:
    host = host.removeprefix("::ffff:")
    return None if ipaddress.ip_address(host).is_loopback else host


def listen(address: Address, node_rank: int | None) -> socket.socket:
    """Node 0 listens on the job's port and the others on any. Without a node rank, whoever can take the port does."""
    host, port = address
    if node_rank == 0 or (node_rank is None and _is_this_host(host)):
        try:
            return _listen(host, port)
        except OSError as error:
            if node_rank == 0:
                raise SetupError(
                    f"Node 0 cannot listen at {host}, port {port} (--address): {error}. Another job may be using the "
                    "port, or two nodes have been given --node-rank 0."
                ) from None
    return _listen(host, 0)


def _listen(host: str, port: int) -> socket.socket:
    if host == "::1":
        return socket.create_server((host, port), family=socket.AF_INET6)
    if host in LOOPBACK:
        return socket.create_server(("127.0.0.1", port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _is_this_host(host: str) -> bool:
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False
