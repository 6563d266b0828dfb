"""The user's code may be edited after it has trained a model."""

import sys

import pytest

import fedgen_flwr
from fedgen_flwr import InputError
from fedgen_flwr.results.fingerprints import code_fingerprints
from tests.support import HOSPITALS, command, patients, run

MODULE = """
from torch import nn
from layers import WIDTH

ACTIVATION = nn.ReLU

def unrelated():
    return 1

def net(task):
    "A network."
    return nn.Sequential(nn.Linear(task.inputs, WIDTH), ACTIVATION(), nn.Linear(WIDTH, 2))
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "layers.py").write_text("WIDTH = 8")
    (tmp_path / "edited.py").write_text(MODULE)
    yield tmp_path / "edited.py"
    for name in ("edited", "layers"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("ReLU", "Sigmoid", True),
        ("ACTIVATION(), ", "", True),
        ("return 1", "return 2", False),
        ('"A network."', '"My network."  # the best', False),
    ],
)
def test_only_code_that_the_factory_uses_counts(code, old, new, matters):
    before = code_fingerprints(["edited:net"])
    code.write_text(MODULE.replace(old, new))
    assert (code_fingerprints(["edited:net"]) != before) == matters


def test_a_file_that_it_imports_counts(code):
    before = code_fingerprints(["edited:net"])
    code.with_name("layers.py").write_text("WIDTH = 9")
    assert code_fingerprints(["edited:net"]) != before


def test_an_edit_stops_resume_predict_and_init_until_it_is_accepted(code):
    patients().to_csv("rows.csv", index=False)
    keys = {"dataset": "rows.csv", **HOSPITALS, "model": "edited:net", "R": 2}
    results = run(**keys, name="study")
    code.write_text(MODULE.replace("ReLU", "Sigmoid"))
    for words in (["resume", "study", "trials=2"], ["predict", "study", "rows.csv"]):
        outcome = command(*words)
        assert (outcome.code, "edited:net has been edited" in outcome.err) == (2, True)
    for refused in (results.estimator, lambda: run(**keys, init=results.path)):
        with pytest.raises(InputError, match=r"accept.edits"):
            refused()
    assert command("predict", "study", "rows.csv", "--accept-edits").code == 0
    assert command("resume", "study", "trials=2", "accept-edits=true").code == 0
    assert any("accepted" in note for note in fedgen_flwr.load("study").summary["notes"])
    assert command("predict", "study", "rows.csv").code == 0
