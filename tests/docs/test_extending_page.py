"""The examples of docs/extending.md run as they are printed, and learn."""

import re
import shlex

import pytest

from tests.support import ROOT, command

PAGE = (ROOT / "docs/extending.md").read_text("utf-8")


@pytest.mark.parametrize("line", re.findall(r"^    fedgen (run .*)", PAGE, re.MULTILINE))
def test_an_example_learns(line, tmp_path, monkeypatch):
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    outcome = command(*shlex.split(line), "report=false", "--json")
    assert outcome.code == 0, outcome.err
    assert outcome.json["headline"]["population_risk"] < 0.25
    assert not outcome.json["warnings"]
