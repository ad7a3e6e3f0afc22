"""The examples of the README and docs/time-and-failure.md, as the pages have them, and what they print."""

import os
import re
import subprocess
import sys

import pytest
from leveret import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


PREAMBLE, *EXAMPLES = blocks("docs/time-and-failure.md", "python")
OUTPUTS = blocks("docs/time-and-failure.md", "text")


def printed(program, broker):
    """With its warnings and errors."""
    variables = os.environ | {"AMQP_URL": broker.url}
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, env=variables, stderr=subprocess.STDOUT, text=True, timeout=60)


@pytest.mark.parametrize("number", range(max(len(EXAMPLES), len(OUTPUTS))))
def test_an_example_prints_what_the_page_shows(leveret, number):
    assert printed(PREAMBLE + EXAMPLES[number], leveret) == OUTPUTS[number]


def test_the_readme_sends_and_gets_a_message(leveret):
    (example,) = blocks("README.md", "python")
    example = example.replace("127.0.0.1", f"127.0.0.1:{leveret.port}")
    assert printed(example, leveret) == "Basic.Ack\norder 42\n"
