"""What was promised of each message, and what became of it."""

import struct
import threading
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from random import Random

#: A body is its checksum, its number, and noise.
HEAD = struct.Struct(">IQ")
NOISE = Random(0).randbytes(4 << 20)
#: The broker's clock counts whole milliseconds.
CLOCK_SLACK = 0.002


@dataclass(slots=True)
class Entry:
    flow: str
    #: The destinations at which it has yet to be seen.
    awaited: tuple[str, ...]
    persistent: bool
    not_before: float
    #: The connection that published it.
    session: int
    stops: int
    crashes: int
    #: None while the broker has said neither yes nor no.
    accepted: bool | None = None
    seen: tuple[str, ...] = ()
    #: The destinations at which the broker is known to have read its acknowledgement.
    settled: tuple[str, ...] = ()


class Ledger:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entries: dict[int, Entry] = {}
        self.next_number = 0
        #: Every end of the broker is a stop. Those that were not clean are crashes too.
        self.stops = self.crashes = 0
        self.totals: Counter[str] = Counter()
        self.arrivals: Counter[str] = Counter()
        self.newest: dict[tuple[str, int], int] = {}
        self.faults: list[str] = []

    def fault(self, text: str) -> None:
        self.faults.append(text)
        if len(self.faults) <= 50:
            print(f"FAULT: {text}", flush=True)

    def count(self, what: str, amount: int = 1) -> None:
        with self.lock:
            self.totals[what] += amount

    def issue(
        self,
        flow: str,
        destinations: tuple[str, ...],
        size: int,
        persistent: bool,
        delay_ms: int,
        session: int,
    ) -> tuple[int, bytes]:
        """A new message's number and body."""
        with self.lock:
            number = self.next_number = self.next_number + 1
            not_before = time.monotonic() + delay_ms / 1000 - CLOCK_SLACK
            entry = Entry(flow, destinations, persistent, not_before, session, self.stops, self.crashes)
            self.entries[number] = entry
            self.totals["published"] += 1
            self.totals["bytes"] += size
        start = number % 4096
        noise = NOISE[start : start + size]
        return number, HEAD.pack(zlib.crc32(noise, number), number) + noise

    def answer(self, number: int, accepted: bool) -> None:
        self.entries[number].accepted = accepted
        self.count("confirmed" if accepted else "refused or rolled back")

    def identify(self, body: bytes) -> int:
        checksum, number = HEAD.unpack_from(body)
        if checksum != zlib.crc32(memoryview(body)[HEAD.size :], number):
            raise ValueError(f"message {number} is damaged")
        return number

    def arrive(self, number: int, destination: str, redelivered: bool, ordered: bool) -> None:
        """A consumer has it, and means to acknowledge it."""
        with self.lock:
            entry = self.entries.get(number)
            if entry is None or destination not in entry.awaited + entry.seen:
                return self.fault(f"{destination} got {number}, which is audited or not its own: {entry}")
            self.arrivals[destination] += 1
            if (early := entry.not_before - time.monotonic()) > 0:
                self.fault(f"{destination} got {number} {early:.3f} s early: {entry}")
            if destination in entry.seen:
                self.totals["seen again"] += 1
                # A crash may forget an acknowledgement, or leave a message at both ends of a move.
                if entry.crashes == self.crashes and (destination in entry.settled or not redelivered):
                    self.fault(f"{destination} got {number} twice ({redelivered=}): {entry}")
                return
            entry.awaited = tuple(other for other in entry.awaited if other != destination)
            entry.seen += (destination,)
            if ordered:
                if number < self.newest.get((destination, entry.session), 0):
                    self.fault(f"{destination} got {number} out of order: {entry}")
                self.newest[destination, entry.session] = number

    def settle(self, numbers: list[int], destination: str) -> None:
        with self.lock:
            for number in numbers:
                if entry := self.entries.get(number):
                    entry.settled += (destination,)

    def owed(self) -> dict[int, Entry]:
        """The confirmed messages that have yet to arrive somewhere."""
        with self.lock:
            return {
                number: entry
                for number, entry in self.entries.items()
                if entry.accepted and entry.awaited and (entry.persistent or entry.stops == self.stops)
            }

    def audit(self) -> None:
        """Closes the books, once the broker is empty."""
        for number, entry in self.owed().items():
            self.fault(f"{number} was confirmed and is lost: {entry}")
        for number, entry in self.entries.items():
            if entry.accepted is False and entry.seen:
                self.fault(f"{number} was refused and arrived: {entry}")
            elif entry.accepted and entry.awaited and not entry.persistent:
                self.count("transient, and gone with a stop")
        self.entries, self.newest = {}, {}
