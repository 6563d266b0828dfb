"""The tutorials run as they are printed, and print what they say."""

import re
import shlex
import subprocess
import sys
from itertools import combinations

import pytest

from tests.support import ROOT, command

NUMBER = re.compile(r"\d+(?:\.(\d+))?(?=%)|\d+\.(\d+)|(?<=±)\d+")
CELL = re.compile(r"\s{2,}")


def is_same(shown, printed):
    """Compare two words. Another processor may move a figure's last digit."""
    a, b = NUMBER.search(shown), NUMBER.search(printed)
    if not (a and b) or NUMBER.sub("#", shown) != NUMBER.sub("#", printed):
        return shown == printed
    return abs(float(a[0]) - float(b[0])) < 2.5 * 0.1 ** len(a[1] or a[2] or "")


def words(text):
    return text.replace("± ", "±").split()


def are_same(shown, printed):
    return len(shown) == len(printed) and all(map(is_same, shown, printed))


def is_a_row_of(shown, printed):
    """Whether a table's row has the cells of the printed one, of which it may leave some out."""
    cells = iter(CELL.split(printed.strip()))
    return all(
        any(are_same(words(cell), words(other)) for other in cells)
        for cell in CELL.split(shown.strip())
    )


def is_said_in(shown, printed):
    """Whether these are whole sentences of a printed line, word for word."""
    own, sentences = words(shown), re.split(r"(?<=[.?])\s+", printed)
    parts = combinations(range(len(sentences) + 1), 2)
    return any(are_same(own, words(" ".join(sentences[first:stop]))) for first, stop in parts)


def not_printed(block, lines):
    """Return the rows and the sentences of a block that are not in the output. A page wraps."""
    wrapped = re.sub(r"(?m)^(?!.*\S  )(.{60,}[^.?:\n])\n(?=\S)", r"\1 ", block)
    return [
        shown
        for shown in filter(str.strip, wrapped.splitlines())
        if not any(is_a_row_of(shown, line) or is_said_in(shown, line) for line in lines)
    ]


def test_the_check_notices_a_word_more_or_less():
    printed = ["It is not clearly better. The error is 12%.", "fedavg   12% ± 1   40"]
    assert not_printed("It is not clearly better.\nfedavg   40\n", printed) == []
    for wrong in (
        "It is clearly better.",
        "clearly better.",
        "The error is not 12%.",
        "40   fedavg",
    ):
        assert not_printed(wrong, printed) == [wrong]


@pytest.mark.parametrize("name", ["rounds", "tutorial", "methods", "effects"])
@pytest.mark.slow
def test_a_tutorial_runs_in_an_empty_folder(name, tmp_path, monkeypatch, request, out):
    if name == "methods":
        monkeypatch.setenv("FEDGEN_DATA_DIR", str(request.getfixturevalue("real_data")))
    page, printed = (ROOT / f"docs/{name}.md").read_text("utf-8"), ""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "2000")
    for line in re.findall(r"^    fedgen (.*)", page.replace("\\\n", ""), re.MULTILINE):
        outcome = command(*shlex.split(line))
        assert outcome.code == 0, outcome.err
        printed += outcome.out
    shown = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))
    assert shown.count("\n") > 5
    assert not_printed(shown, printed.splitlines()) == []
    if name == "tutorial":
        report = (out / "hospitals/report.html").read_text("utf-8")
        for row in re.findall(r"(?m)^\| (\w.*) \|$", page):
            assert f"<td>{row.replace(' | ', '</td><td>')}</td>" in report
        both = page + (ROOT / "docs/models.md").read_text("utf-8")
        for code in re.findall(r"```python\n(.*?)```", both, re.DOTALL):
            exec(code, {})


@pytest.mark.parametrize(
    ("name", "file"), [("README.md", "gap.pdf"), ("docs/paper.md", "table.tex")]
)
@pytest.mark.slow
def test_a_pages_commands_and_code_run_as_printed(name, file, tmp_path, monkeypatch):
    page = (ROOT / name).read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for line in re.findall(r"^    fedgen (.*)", page, re.MULTILINE):
        outcome = command(*shlex.split(line))
        assert outcome.code == 0, outcome.err
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, {})
    assert (tmp_path / file).stat().st_size


@pytest.mark.slow
def test_the_example_of_a_test_passes_under_pytest(tmp_path):
    pages = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("extending", "uses"))
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", pages, re.DOTALL):
        (tmp_path / name).write_text(code)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout
