"""Times pika and Debian's Java client, with their default settings, on RabbitMQ and on Leveret.

    python3 benches/clients.py [--messages N]

The size is the number of 256 B messages. Cases that wait for each answer do a tenth as many, and connections a
hundredth. Growth is the time for one of them at the larger size over that at the smaller, so 1 is flat.
It installs pika under target, and needs Debian's librabbitmq-client-java and default-jdk-headless.
benches/with-brokers tells how to choose the cores, ports and binaries.
"""

import argparse
import os
import subprocess
import venv
from pathlib import Path

from beside import BENCHES, Table, brokers

JARS = [Path(f"/usr/share/java/{name}.jar") for name in ("amqp-client", "slf4j-api", "slf4j-nop")]


def python_with_pika() -> str:
    place = Path(os.environ.get("CARGO_TARGET_DIR", BENCHES.parent / "target"), "clients-venv")
    if not (place / "bin/pip").exists():
        venv.create(place, with_pip=True)
    python, requirements = f"{place}/bin/python", f"{BENCHES.parent}/tests/conformance/requirements.txt"
    install = ["install", "--quiet", "--disable-pip-version-check", "--constraint", requirements, "pika"]
    subprocess.run([python, "-m", "pip", *install], check=True)
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--messages", type=int, default=30_000, help="the larger size, at least 1000")
    large = parser.parse_args().messages
    if large < 1000:
        parser.error("--messages must be at least 1000")
    if not all(jar.exists() for jar in JARS):
        raise SystemExit(
            "Install the Java client first: apt-get install librabbitmq-client-java default-jdk-headless"
        )
    entrants, sizes = brokers(), (large // 10, large)
    programs = {
        "pika": [python_with_pika(), "-Wignore::DeprecationWarning", f"{BENCHES}/libraries/with_pika.py"],
        "The Java client": ["java", "-cp", ":".join(map(str, JARS)), f"{BENCHES}/libraries/WithJava.java"],
    }
    for title, program in programs.items():
        table = Table(title, sizes, as_rates=True)
        # The later of two rounds of one size counts: the first warms up the client and the broker.
        rounds = (sizes[0] if title == "pika" else large, *sizes)
        for broker in entrants:
            for line in subprocess.check_output(
                [*program, broker.url, *map(str, rounds)], text=True
            ).splitlines():
                case, size, seconds = line.split("\t")
                table.add(case, broker, int(size), float(seconds))
        table.show()


if __name__ == "__main__":
    main()
