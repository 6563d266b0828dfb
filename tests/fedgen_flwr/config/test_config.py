import os

import numpy as np
import pytest

from clients.protocol.errors import InputError
from fedgen_flwr.config.catalogue import DEFAULTS
from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.recipes import read_recipe, split_pairs
from fedgen_flwr.config.sweeps import Keys
from tests.support import command


def test_text_lists_and_arrays_give_the_same_sweep():
    forms = ["1, 2,5", [1, 2, 5], np.array([1, 2, 5]), ("1", 2.0, 5)]
    assert {Keys.parse({"R": form}).given["R"] for form in forms} == {(1, 2, 5)}
    keys = Keys.parse(
        {
            "batch_size": "1,auto",
            "intercept": [True, "FALSE"],
            "classes": "0,1 vs 2",
            "unseen": "0.2",
        }
    )
    assert keys.swept == ("batch-size", "intercept")
    assert Keys.parse(keys.flat()) == keys
    assert len(keys.settings()) == 4
    assert Keys.parse(DEFAULTS).flat() == DEFAULTS


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("R=101", "R=101 needs 101 shards, but a client has only n=100"),
        ("K=100 n=100", "need more than the 1,797 rows"),
        ("trails=3", "Did you mean 'trials'?"),
        ("k=3", "Did you mean 'K'?"),
        ("rounds=3", "Did you mean 'R'?"),
        ("R=many", "R='many' is not allowed. Give a whole number from 1"),
        ("R=2.5", "whole number"),
        ("R=0", "from 1"),
        ("R=1,,2", "R=''"),
        ("R=2,2", "none twice"),
        ("R=1 R=2", "given twice"),
        ("R = 5", "KEY=VALUE pair"),
        ("lr=nan", "lr='nan' is not allowed"),
        ("lr=inf", "lr='inf' is not allowed"),
        ("weight-decay=0,01", "decimal point"),
        ("lr=auto,0.01", "come to the same"),
        ("trials=1,2", "cannot be swept"),
        ("trials=1000000", "the limits are"),
        ("dataset=mnsit", "Did you mean 'mnist'?"),
        ("dataset=absent.csv", "was not found"),
        ("dataset=mnist", "data-dir"),
        ("data-dir=/no/such/folder dataset=mnist", "is not a folder"),
        (f"output-dir={os.devnull}/results", "cannot be written to"),
        ("name=../up", "plain folder name"),
        ("classes=1,11", "no label '11'"),
        ("classes=1", "at least two classes"),
        ("model=resnet", "Did you mean 'resnet8'?"),
        ("model=absent:net", "importing 'absent' failed"),
        ("strategy=tests.plugins:Halfwy", "Did you mean 'Halfway'?"),
        ("strategy=tests.plugins:frozen", "must return a fedgen_flwr.Algorithm"),
        ("held-out=0.5", "it needs n=0"),
        ("input-noise=0.5", "it needs noisy-clients"),
        ("momentum=0.9", "would have no effect"),
        ("steps=100", "needs schedule=steps"),
        ("schedule=steps steps=5", "cannot be cut into R=10"),
        ("per-round=2 R=3", "would never train"),
        ("partition=natural", "Set client-column"),
        ("partition=dirichlet alpha=0.01 K=16 n=100 classes=all", "runs out of class"),
        ("population=test", "the test split has 0"),
        ("n=50 shard-size=2", "both set n"),
        ("dataset=synthetic-regression", "Set model=linear"),
        ("init=absent", "no results folder"),
        ("model=cnn device=cuda:99", "Set device=cpu"),
        ("--nodes 0", "give 1 to"),
        ("no-such-recipe", "`fedgen recipes`"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(words, message, out):
    outcome = command("run", *words.split())
    assert (outcome.code, outcome.out) == (2, "")
    [error] = [line for line in outcome.err.splitlines() if not line.startswith("Starting ")]
    assert message in error
    assert not list(out.glob("*"))


@pytest.mark.parametrize(
    "keys", [{"R": True}, {"lr": float("nan")}, {"K": None}, {"R": []}, {"intercept": 7}]
)
def test_values_of_the_wrong_type_are_refused_in_python_too(keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        Keys.parse(keys)


def test_quotes_that_flwr_run_needs_may_be_left_on():
    assert split_pairs(["dataset='mnist'", "classes=“1 vs 6”"]) == {
        "dataset": "mnist",
        "classes": "1 vs 6",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "r.toml").write_bytes(
        newline.join(["R = [1, 2]", "label_column = 'é'"]).encode(encoding)
    )
    assert read_recipe(path).keys.flat() == {"R": "1,2", "label-column": "é"}


def test_a_broken_recipe_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "r.toml").write_text("K = 3\nR = 1,2\n")
    with pytest.raises(InputError, match=r"line 2.*straight quotes"):
        read_recipe(path)


def test_a_list_of_columns_may_be_longer_than_a_sweep():
    genes = [f"gene{at}" for at in range(20_000)]
    assert Keys.parse({"drop_columns": genes}).first.drop_columns.split(",") == genes


def test_a_plugins_key_may_be_named_like_an_attribute_of_a_setting():
    config = Config.of({"family": "poisson", "batch-size": 3})
    assert (config["family"], config["batch-size"], config["copy"]) == ("poisson", 3, None)
