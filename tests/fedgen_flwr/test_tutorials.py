"""The tutorials run as they are printed, and print what they say."""

import re
import shlex

import pytest

from tests.support import ROOT, command

NUMBER = r"(?<![\d.])\d\.\d{4}"


@pytest.mark.parametrize("name", ["tutorial", "methods"])
def test_a_tutorial_runs_in_an_empty_folder(name, tmp_path, monkeypatch):
    page, printed = (ROOT / f"docs/{name}.md").read_text("utf-8"), ""
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^    fedgen (.*)", page.replace("\\\n", ""), re.MULTILINE):
        outcome = command(*shlex.split(line))
        assert outcome.code == 0, outcome.err
        printed += outcome.out
    shown = re.findall(NUMBER, "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)))
    # Another processor may round a few of them differently.
    assert sum(number in printed for number in shown) >= 0.7 * len(shown) > 0
    if name == "tutorial":
        both = page + (ROOT / "docs/models.md").read_text("utf-8")
        for code in re.findall(r"```python\n(.*?)```", both, re.DOTALL):
            exec(code, {})
