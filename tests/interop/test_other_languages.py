"""amqplib and the Java client. Each program checks itself, and prints `kill` to have the broker killed."""

import subprocess
from pathlib import Path

import pytest

JARS = ":".join(f"/usr/share/java/{name}.jar" for name in ("amqp-client", "slf4j-api", "slf4j-nop"))
PROGRAMS = {
    "amqplib": ["node", "amqplib.test.mjs"],
    "java": ["java", "-XX:TieredStopAtLevel=1", "-cp", JARS, "SpringTraffic.java"],
}


@pytest.mark.parametrize("client", PROGRAMS)
def test_work_queue_calls_confirms_and_recovery(leveret, client):
    program = subprocess.Popen(
        [*PROGRAMS[client], leveret.url], cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True
    )
    try:
        assert program.stdout.readline() == "kill\n"
        leveret.crash_and_restart()
        assert (program.communicate()[0], program.returncode) == ("recovered\n", 0)
    finally:
        program.kill()
