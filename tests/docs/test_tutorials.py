"""The tutorials run as they are printed, and print what they say."""

import re
import shlex

import pytest

from tests.support import ROOT, command

NUMBER = re.compile(r"\d+(?:\.(\d+))?(?=%)|\d+\.(\d+)|(?<=±)\d+")


def is_same(shown, printed):
    """Compare two words. Another processor may move a figure's last digit."""
    a, b = NUMBER.search(shown), NUMBER.search(printed)
    if not (a and b) or NUMBER.sub("#", shown) != NUMBER.sub("#", printed):
        return shown == printed
    return abs(float(a[0]) - float(b[0])) < 2.5 * 0.1 ** len(a[1] or a[2] or "")


def reads_as(shown, printed):
    """Whether a line is the printed one, of which a page may leave out columns or wrap the rest."""
    rest = iter(printed.replace("± ", "±").split())
    return all(
        any(is_same(word, other) for other in rest) for word in shown.replace("± ", "±").split()
    )


@pytest.mark.parametrize("name", ["rounds", "tutorial", "methods", "effects"])
@pytest.mark.slow
def test_a_tutorial_runs_in_an_empty_folder(name, tmp_path, monkeypatch, request):
    if name == "methods":
        monkeypatch.setenv("FEDGEN_DATA_DIR", str(request.getfixturevalue("real_data")))
    page, printed = (ROOT / f"docs/{name}.md").read_text("utf-8"), ""
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^    fedgen (.*)", page.replace("\\\n", ""), re.MULTILINE):
        outcome = command(*shlex.split(line))
        assert outcome.code == 0, outcome.err
        printed += outcome.out
    shown = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)).splitlines()
    lines = printed.splitlines()
    assert len(shown) > 5
    assert [line for line in shown if not any(reads_as(line, other) for other in lines)] == []
    if name == "tutorial":
        both = page + (ROOT / "docs/models.md").read_text("utf-8")
        for code in re.findall(r"```python\n(.*?)```", both, re.DOTALL):
            exec(code, {})
