"""Compares Leveret with the RabbitMQ at a URL, on seeded sequences of operations."""

import argparse
import signal
import sys
from collections import Counter
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path

sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in ("conformance", "support")]

from compare import is_unanimous, run, shrink
from generate import Generator
from leveret import Leveret


def report(seed, difference, names):
    print(f"Seed {seed} differs:")
    for number, step in enumerate(difference.steps, 1):
        print(f"  {number:2} {step}")
    for strand, views in difference.views.items():
        alike = (
            len(list(takewhile(is_unanimous, zip(*views))))
            if all(type(each) is list for each in views)
            else 0
        )
        print(" ", *strand, f"(after {alike} alike)" if alike else "")
        for name, seen, refusal in zip(names, views, difference.refusals, strict=True):
            print(
                f"    {name}:",
                seen[alike:] if alike else seen,
                refusal if seen and strand[1] == "closed" else "",
            )


def main():
    parser = argparse.ArgumentParser(prog="python3 tests/differential", description=__doc__)
    parser.add_argument("url", help="the reference, such as amqp://guest:guest@127.0.0.1:5672/%%2f")
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many sequences to run")
    parser.add_argument("--length", type=int, default=40, help="steps in a sequence")
    parser.add_argument(
        "--shards", type=int, nargs="+", default=[1, 3], help="one Leveret is started for each"
    )
    parser.add_argument("--keep-going", action="store_true", help="do not stop at the first difference")
    parser.add_argument("--no-shrink", action="store_true", help="show a difference as it was found")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    with ExitStack() as stack:
        urls = [options.url] + [stack.enter_context(Leveret(shards)).url for shards in options.shards]
        names = ["RabbitMQ"] + [f"--shards {shards}" for shards in options.shards]
        # Blocked, it still resumes the process, and stays pending for `run` to see.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCONT})
        outcomes, tally = Counter(), Counter()
        for seed in range(options.seed, options.seed + options.count):
            steps = Generator(seed).sequence(options.length)
            try:
                first = run(urls, steps, tally=tally)
            except Exception as error:
                error.add_note(f"Seed {seed}, with {dict(zip(names, urls, strict=True))}")
                raise
            again = first and run(urls, steps)
            outcomes["differed" if again else "differed once only" if first else "agreed"] += 1
            if first:
                if not again:
                    print("A race, or a broker that was late:")
                report(
                    seed, first if not again else again if options.no_shrink else shrink(urls, again), names
                )
            if again and not options.keep_going:
                break
            if outcomes.total() % 100 == 0:
                print(f"Up to seed {seed}: {dict(outcomes)}")
        print(f"{dict(outcomes)}\nCompared: {dict(tally.most_common())}")
        return outcomes["agreed"] < outcomes.total()


sys.exit(main())
