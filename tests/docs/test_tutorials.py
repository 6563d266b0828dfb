"""The tutorials run as they are printed, and print what they say."""

import re
import shlex

import pytest

from tests.support import ROOT, command

NUMBER = re.compile(r"\d+\.(\d+)")


def reads_as(shown, printed):
    """Whether two lines are equal, but for the last digits, which another processor may move."""
    shown, printed = (" ".join(line.split()) for line in (shown, printed))
    if NUMBER.sub("#", shown) != NUMBER.sub("#", printed):
        return False
    pairs = zip(NUMBER.finditer(shown), NUMBER.finditer(printed), strict=True)
    return all(abs(float(a[0]) - float(b[0])) < 2.5 * 0.1 ** len(a[1]) for a, b in pairs)


@pytest.mark.parametrize("name", ["tutorial", "methods"])
@pytest.mark.slow
def test_a_tutorial_runs_in_an_empty_folder(name, tmp_path, monkeypatch):
    page, printed = (ROOT / f"docs/{name}.md").read_text("utf-8"), ""
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^    fedgen (.*)", page.replace("\\\n", ""), re.MULTILINE):
        outcome = command(*shlex.split(line))
        assert outcome.code == 0, outcome.err
        printed += outcome.out
    shown = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)).splitlines()
    lines = printed.splitlines()
    assert len(shown) > 10
    assert [line for line in shown if not any(reads_as(line, other) for other in lines)] == []
    if name == "tutorial":
        both = page + (ROOT / "docs/models.md").read_text("utf-8")
        for code in re.findall(r"```python\n(.*?)```", both, re.DOTALL):
            exec(code, {})
