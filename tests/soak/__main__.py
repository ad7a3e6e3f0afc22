"""Runs a broker under every kind of traffic and upset, accounts for each message, and looks for leaks.

The first round has kills and restarts. The others share one process, since a restart would hide a leak.
"""

import argparse
import itertools
import re
import sys
import time
from pathlib import Path
from random import Random

sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in ("conformance", "support")]

import clients
import flows
import upsets
from clients import Crowd
from ledger import Ledger
from rig import Footprint, Rig, isolate, wait_until

ROUGH_SHARE = 0.6
CALM_ROUNDS = 4
CALM_SHARDS = 3
#: What the allocator, idle threads and the number of spare journal files may add without a leak.
SLACK = Footprint(memory_kib=6 << 10, open_files=0, maps=16, mapped_segments=2, segments=4, disk_kib=64 << 10)
#: What a broker that has worked keeps: its threads' stacks and heaps, each shard's open journal with at most six files
#: of 8 MiB, and the 40 MiB for a full disk.
USED = Footprint(
    memory_kib=12 << 10,
    open_files=CALM_SHARDS,
    maps=16,
    mapped_segments=0,
    segments=0,
    disk_kib=(CALM_SHARDS * 48 + 40) << 10,
)
STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"{time.monotonic() - STARTED:6.0f} s  {text}", flush=True)


def gather(crowd: Crowd) -> None:
    for flow in flows.FLOWS:
        crowd.employ(crowd.draining, clients.publish, flow)
    for sink in flows.SINKS:
        crowd.employ(crowd.ending, clients.consume, sink)
    for work in (clients.make_calls, clients.stall, clients.stall, clients.churn, clients.change_policies):
        crowd.employ(crowd.draining, work)
    for service in (clients.answer_calls, clients.operate, clients.watch):
        crowd.employ(crowd.ending, service)


def leftovers(rig: Rig) -> dict[str, int]:
    """The messages that are still in the broker, and the queues that should have gone."""
    queues = {queue["name"]: queue["messages"] for queue in rig.api("GET", "queues")}
    left = {name: count for name, count in queues.items() if count or name not in flows.QUEUES}
    left.pop("stream", None)
    delayed = rig.api("POST", "exchanges/%2F/later/delayed/list", {"count": 1})["total"]
    return left | ({"later": delayed} if delayed else {})


def run_round(crowd: Crowd, seconds: float, menu: list) -> None:
    rig, ledger, random = crowd.rig, crowd.ledger, crowd.random
    deadline = time.monotonic() + seconds
    ledger.arrivals.clear()
    gather(crowd)
    for upset, how in itertools.chain.from_iterable(
        random.sample(menu, len(menu)) for _ in itertools.count()
    ):
        time.sleep(max(0, min(random.uniform(2, 25), deadline - time.monotonic())))
        if time.monotonic() >= deadline:
            break
        if rig.process.poll() is not None:
            raise SystemExit(f"the broker ended by itself, with {rig.process.returncode}")
        say(f"{upset.__name__} {how.name if how else ''}")
        upset(crowd, random, how)
        before = ledger.totals["confirmed"]
        if not wait_until(lambda: ledger.totals["confirmed"] > before):  # noqa: B023
            ledger.fault("nothing is confirmed any more")
    crowd.draining.set()
    # Twice, since a message on its way between two queues may be counted in neither.
    if not all(wait_until(lambda: not leftovers(rig) and not ledger.owed()) for _ in range(2)):
        ledger.fault(f"the broker does not drain: {leftovers(rig)}")
    crowd.ending.set()
    for thread in crowd.threads:
        thread.join()
    if idle := {sink.destination or sink.queue for sink in flows.SINKS}.union(["replies"]) - set(
        ledger.arrivals
    ):
        ledger.fault(f"nothing reached {idle}")
    ledger.audit()


def measure(rig: Rig, ledger: Ledger, label: str) -> Footprint:
    if not wait_until(lambda: not rig.api("GET", "connections")):
        ledger.fault(f"connections outlive their clients: {rig.api('GET', 'connections')}")
    # Sockets linger for 3 s, and memory goes back once a shard has been idle for a second.
    time.sleep(4)
    samples = []
    for _ in range(8):
        time.sleep(0.5)
        samples.append(rig.footprint())
    footprint = Footprint(*map(min, zip(*samples)))
    say(f"{label}: {footprint}")
    return footprint


def compare(ledger: Ledger, before: Footprint, after: Footprint, slack: Footprint) -> None:
    for name, old, new, allowed in zip(Footprint._fields, before, after, slack):
        if new > old + allowed:
            ledger.fault(f"{name} grew from {old} to {new}")


def soak(rig: Rig, ledger: Ledger, options: argparse.Namespace) -> None:
    random, seconds = Random(options.seed), options.minutes * 60

    def crowd() -> Crowd:
        return Crowd(rig, ledger, random, options.batch)

    rig.start()
    fresh = measure(rig, ledger, "new and empty")
    with crowd().channel() as channel:
        flows.declare(channel)
    run_round(crowd(), seconds * ROUGH_SHARE, upsets.ROUGH)
    upsets.end(crowd(), upsets.signal.SIGTERM)
    upsets.start(crowd(), random, CALM_SHARDS)
    drained = []
    for number in range(1, CALM_ROUNDS + 1):
        run_round(crowd(), seconds * (1 - ROUGH_SHARE) / CALM_ROUNDS, upsets.GENTLE)
        drained.append(measure(rig, ledger, f"drained after calm round {number}"))
    compare(ledger, drained[0], drained[-1], SLACK)
    with crowd().channel() as channel:
        flows.delete(channel)
    compare(ledger, fresh, measure(rig, ledger, "with its queues deleted"), USED)
    say(f"the last process's memory peaked at {rig.memory('VmHWM') >> 20} MiB")
    upsets.end(crowd(), upsets.signal.SIGTERM)
    upsets.check(crowd())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="The broker is $LEVERET, or the debug build."
    )
    parser.add_argument("--minutes", type=float, default=30, help="of traffic; draining takes a few more")
    parser.add_argument(
        "--seed", type=int, default=1, help="picks the upsets, but cannot repeat their timing"
    )
    parser.add_argument("--batch", type=int, default=12, help="what each publisher sends four times a second")
    parser.add_argument("--log", type=Path, default="target/soak.log", help="where to leave the broker's log")
    options = parser.parse_args()
    options.log.parent.mkdir(parents=True, exist_ok=True)
    isolate()
    rig, ledger = Rig(CALM_SHARDS), Ledger()
    try:
        soak(rig, ledger, options)
    finally:
        rig.close(options.log)
    for line in re.findall(r".*(?:panicked|damage).*", options.log.read_text()):
        ledger.fault(f"the broker logged: {line}")
    for what, count in sorted(ledger.totals.items()):
        print(f"{count:15,}  {what}")
    say(f"{len(ledger.faults)} faults")
    return bool(ledger.faults)


sys.exit(main())
