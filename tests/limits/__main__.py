"""Tries the large limits of docs/limits.md from both sides, each on a new broker with capped memory and time."""

import argparse
import sys
import threading
import time
import traceback
from pathlib import Path

sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in ("conformance", "support")]

from leveret import Leveret
from trials import MIB, TRIALS, Trial


def cpu_seconds(broker: Leveret) -> float:
    fields = Path(f"/proc/{broker.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / 100


def run(trial: Trial) -> str:
    """Gives what it cost. Time is the broker's on a CPU, which other work on the machine does not stretch."""
    done = threading.Event()
    with Leveret(shards=1, http=True) as broker:

        def enforce_caps() -> None:
            while not done.wait(0.05):
                if broker.memory("VmHWM") > trial.mebibytes * MIB or cpu_seconds(broker) > trial.seconds:
                    print(f"over its cap, at {broker.memory('VmHWM') // MIB} MiB and {cpu_seconds(broker)} s")
                    return broker.process.kill()

        guard = threading.Thread(target=enforce_caps)
        guard.start()
        try:
            trial.work(broker)
            assert broker.request("GET", "/readyz")[0] == 200
            return f"{broker.memory('VmHWM') // MIB:5} MiB {cpu_seconds(broker):6.1f} s"
        finally:
            done.set()
            guard.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Set $LEVERET to a release build.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(TRIALS)}")
    failures = 0
    for name in parser.parse_args().names or TRIALS:
        started = time.monotonic()
        try:
            print(f"{name:28} {run(TRIALS[name])}, in {time.monotonic() - started:.0f} s", flush=True)
        except Exception:  # noqa: BLE001
            failures += 1
            print(f"{name:28} FAILED\n{traceback.format_exc()[-2000:]}", flush=True)
    return bool(failures)


sys.exit(main())
