"""What happens to the broker while its clients work."""

import signal
import subprocess
import time
from contextlib import suppress
from random import Random

from clients import Crowd
from rig import wait_until

STOP_PATIENCE = 60


def end(crowd: Crowd, how: signal.Signals, is_full: bool = False) -> None:
    rig, ledger = crowd.rig, crowd.ledger
    rig.process.send_signal(how)

    def has_ended() -> bool:
        if is_full:
            rig.fill_disk()
        return rig.process.poll() is not None

    if not wait_until(has_ended, STOP_PATIENCE):
        ledger.fault(f"the broker ignored {how.name} for {STOP_PATIENCE} s ({is_full=})")
    rig.kill()
    status = rig.process.returncode
    if how == signal.SIGTERM and status not in ((0, 1) if is_full else (0,)):
        ledger.fault(f"the broker ended with {status} ({is_full=})")
    with ledger.lock:
        ledger.stops += 1
        ledger.crashes += status != 0
    ledger.count(f"{how.name}{' on a full disk' if is_full else ''}, exit {status}")


def start(crowd: Crowd, random: Random, shards: int) -> None:
    rig = crowd.rig
    crowd.ledger.count("changes of the shard count", shards != rig.shards)
    rig.shards = shards
    # Without the alarm, writes really fail.
    rig.config.write_text(random.choice(("", "disk_free_limit.absolute = 0")))
    rig.start()


def restart(crowd: Crowd, random: Random, how: signal.Signals) -> None:
    end(crowd, how)
    if how == signal.SIGTERM:
        check(crowd)
    start(crowd, random, random.randint(1, 4))


def check(crowd: Crowd) -> None:
    command = [crowd.rig.process.args[0], "check", "--data-dir", crowd.rig.data]
    outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    if outcome.returncode:
        crowd.ledger.fault(f"leveret check: {outcome.stdout}{outcome.stderr}")


def fill_disk(crowd: Crowd, random: Random, how: signal.Signals | None) -> None:
    """Something else takes every byte for a while, including those that the broker gives up."""
    crowd.ledger.count("full disks")
    crowd.rig.fill_disk()
    # Moves go on during an alarm, so they use up what room the broker has kept, and then wait.
    with suppress(TimeoutError):
        crowd.rig.request("POST", "/api/queues/%2F/backlog/move", {"to": "backlog.dead"}, patience=0.05)
    for _ in range(random.randrange(200, 1500)):
        crowd.rig.fill_disk()
        time.sleep(0.01)
    if how:
        end(crowd, how, is_full=True)
        start(crowd, random, crowd.rig.shards)
        time.sleep(random.uniform(0, 3))
    crowd.rig.empty_disk()


def close_connections(crowd: Crowd, _: Random, __: None) -> None:
    crowd.rig.api("DELETE", "connections/username/guest")


def freeze(crowd: Crowd, random: Random, _: None) -> None:
    """As on a host that has too many guests: time passes between any two instructions."""
    for _attempt in range(30):
        for how in (signal.SIGSTOP, signal.SIGCONT):
            crowd.rig.process.send_signal(how)
            time.sleep(random.uniform(0, 0.3) if how == signal.SIGSTOP else random.uniform(0, 0.002))


GENTLE = [(fill_disk, None), (freeze, None), (close_connections, None)]
ROUGH = GENTLE + [
    (upset, how) for upset in (restart, restart, fill_disk) for how in (signal.SIGKILL, signal.SIGTERM)
]
