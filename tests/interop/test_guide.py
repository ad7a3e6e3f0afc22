"""The examples of docs/time-and-failure.md, as the page has them, and the output that it shows."""

import re
import runpy

import pytest
from leveret import ROOT

PAGE = (ROOT / "docs/time-and-failure.md").read_text()
PREAMBLE, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
OUTPUTS = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("number", range(max(len(EXAMPLES), len(OUTPUTS))))
def test_an_example_prints_what_the_page_shows(leveret, monkeypatch, capsys, tmp_path, number):
    monkeypatch.setenv("AMQP_URL", leveret.url)
    (tmp_path / "example.py").write_text(PREAMBLE + EXAMPLES[number])
    runpy.run_path(tmp_path / "example.py")
    assert capsys.readouterr().out == OUTPUTS[number]
