"""The tables of defaults and requirements, on described data and without a federation."""

import shlex
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from clients.protocol.data import Column, Scaling, Schema
from clients.protocol.errors import InputError
from clients.protocol.messages import ClientInfo, Description
from fedgen_flwr.config import defaults, requirements
from fedgen_flwr.config.catalogue import DOCUMENTED, OWN_KEYS
from fedgen_flwr.config.recipes import split_pairs
from fedgen_flwr.config.resolve import resolve, resolved_keys
from fedgen_flwr.config.sweeps import Keys
from strategies.data_summary import DataSummary
from tests.support import DECLARED

COLUMNS = tuple(Column(name) for name in "abcd")
CLIENTS = (ClientInfo("north", 500, 0.5), ClientInfo("south", 300, 0.5))
THREE = (*CLIENTS, ClientInfo("west", 200, 0.5))
IMAGES = Description("", 1, Schema((8, 8, 1), ("0", "1", "2")), Scaling(), (), 5000, 0, "")
TABLE = Description("", 1, Schema((4,), ("no", "yes"), COLUMNS), None, CLIENTS, 800, 0, "")
TABLE = replace(TABLE, reserves=True)
DICTIONARY = f"label-column=ill dictionary={DECLARED['dictionary']}"
NUMBERS = replace(TABLE, schema=Schema((4,), (), COLUMNS))
DATA = {
    "images": ("classes=all", IMAGES),
    "split": ("classes=all", replace(IMAGES, test_rows=1000)),
    "table": ("dataset=t.csv", TABLE),
    "declared": (f"dataset=t.csv {DICTIONARY}", replace(TABLE, reserves=False)),
    "own images": ("dataset=i.npz", IMAGES),
    "deep images": ("dataset=i.npz", replace(IMAGES, scaling=None, reserves=True)),
    "numbers": ("dataset=t.csv model=linear", NUMBERS),
    "site": ("sites=north,south", replace(TABLE, site="north")),
    "guarded site": ("sites=north,south", replace(TABLE, site="north", has_policy=True)),
    "three sites": ("dataset=t.csv", replace(TABLE, clients=THREE, secure_sums=("a", "b", "c"))),
}


def resolved(data, words):
    usual, description = DATA[data]
    keys = Keys.parse(split_pairs(usual.split()) | split_pairs(shlex.split(words)))
    summary = DataSummary((description,), description.schema)
    return resolve(keys, summary, lambda *_: np.full((1, 10, 1), 100))[0].config


DEFAULTS = [
    ("table", "", "R", 10),
    ("table", "model=trees", "R", 50),
    ("table", "model=trees R=10", "R", 10),
    ("images", "model=mlp", "optimizer", "sgd"),
    ("images", "model=mlp optimizer=adam", "lr", 0.001),
    ("declared", "epsilon=1", "R", 1),
    ("declared", "epsilon=1", "passes", 10),
    ("declared", "epsilon=1 R=5", "passes", 1),
    ("declared", "epsilon=1 model=logistic", "row-clip", 1.68),  # 3/4 of the root of 4 + 1
    ("images", "epsilon=1 model=mlp n=400", "batch-size", 400),
    ("images", "epsilon=100 model=mlp n=400", "batch-size", 200),
    ("table", "model=trees", "depth", 7),
    ("table", "model=trees lr=0.3", "solver", "exact"),
    ("numbers", "", "classes", "none"),
    ("images", "", "partition", "iid"),
    ("table", "", "partition", "natural"),
    ("images", "", "n", 100),
    ("table", "", "n", 0),
    ("images", "", "K", 10),
    ("table", "", "K", 2),
    ("table", "", "weights", "size"),
    ("table", "n=50", "weights", "uniform"),
    ("table", "model=logistic", "solver", "exact"),
    ("table", "model=logistic lr=0.1", "solver", "sgd"),
    ("images", "model=logistic", "solver", "sgd"),
    ("numbers", "solver=sgd", "epochs", 50),
    ("numbers", "schedule=epochs", "epochs", 1),
    ("numbers", "solver=sgd", "batch-size", 10),
    ("numbers", "solver=sgd", "lr", 0.5 / (len(COLUMNS) + 1)),
    ("numbers", "solver=sgd", "anneal", 0.1),
    ("images", "", "weight-decay", 0.0001),
    ("images", "", "intercept", False),
    ("table", "", "intercept", True),
    ("numbers", "", "init", "zeros"),
    ("images", "", "kernel", "rbf"),
    ("images", "", "gamma", 1 / 64),
    ("images", "model=cnn dataset=cifar10", "augment", True),
    ("images", "dataset=cifar10", "augment", False),
    ("table", "", "secure-sums", False),
    ("three sites", "", "secure-sums", True),
    ("three sites", "", "baselines", False),
    ("table", "", "baselines", True),
    ("images", "", "baselines", False),
    ("table", "", "intervals", "corrected"),
    ("images", "", "intervals", "pool"),
]

REFUSALS = [
    ("images", "held-out=5 K=6", "less than a row for each"),
    ("split", "held-out=100 population=test", "cannot cut the test split"),
    ("declared", "epsilon=1 fault=slow faulty=0.5", "epsilon does not go with fault"),
    ("guarded site", "fault=slow faulty=0.5", "fault is for simulations"),
    ("table", "epsilon=1 model=trees", "fitted from exact sums"),
    ("table", "epsilon=1 model=logistic solver=exact", "sums have no noise"),
    ("table", "epsilon=1 schedule=steps steps=20", "no fixed number of steps"),
    ("table", "epsilon=1 partition=classes", "other rows' labels"),
    ("table", "epsilon=1 time-column=t", "other rows' times"),
    ("table", "epsilon=1 class-weight=balanced", "repeats a row"),
    ("table", "epsilon=1 target-sensitivity=0.9", "threshold comes from rows"),
    ("table", "epsilon=1", "needs a data dictionary"),
    ("declared", "epsilon=1 dictionary=DRAFT", "is not marked as public"),
    ("deep images", "epsilon=1", "images of 16 bits"),
    ("own images", "epsilon=1", "classes must not follow from the rows"),
    ("images", "epsilon=1 model=mlp local=a:b", "cannot clip row by row"),
    ("images", "epsilon=1 model=mlp normalisation=estimate", "reads the rows without noise"),
    ("table", "epsilon=1 personalise=finetune", "which trains without noise"),
    ("images", "epsilon=1 model=mlp optimizer=adam", "those of SGD"),
    ("table", "epsilon=1 baselines=true", "which train without noise"),
    ("table", "epsilon=1 contraction=true", "share their noise"),
    ("images", "n=50 shard-size=2", "both set n"),
    ("images", "partition=natural", "needs data that name clients"),
    ("table", "population=test", "rows that are not theirs"),
    ("site", "partition=iid", "would move rows between sites"),
    ("images", "unseen=each", "needs partition=natural"),
    ("numbers", "partition=dirichlet n=20", "needs classes, and an n"),
    ("numbers", "partition=classes", "needs data with classes"),
    ("images", "noisy-clients=0.01", "less than one client"),
    ("split", "population=test unseen=2", "difference between two splits"),
    ("images", "population=test", "needs a test row for each"),
    ("images", "passes=500000", "too many rounds"),
    ("images", "schedule=steps steps=5", "cannot be cut into"),
    ("images", "schedule=steps steps=50 passes=2", "Raise steps instead"),
    ("images", "schedule=epochs passes=2", "Raise R instead"),
    ("images", "per-round=11", "is more than K"),
    ("images", "per-round=2 R=3", "would never train"),
    ("images", "error-tolerance=1", "is for a regression"),
    ("images", "target-sensitivity=0.9", "needs two classes"),
    ("images", "class-weight=balanced", "is for a table with classes"),
    ("images", "model=cnn init=sphere", "Leave init out for a network"),
    ("images", "device=cuda", "runs on the CPU"),
    ("table", "model=examples.naive_bayes:NaiveBayes solver=sgd", "its own algorithm alone"),
    ("split", "held-out=plan population=test", "certifies on the clients' own rows"),
    ("table", "time-column=t partition=dirichlet n=20", "does not go with partition"),
    ("table", "time-column=t held-out=checkpoint", "rows that follow time"),
    ("table", "group-column=a schedule=steps steps=20", "draws single rows"),
    ("table", "held-out=0 trials=2", "fitted on every row of its clients"),
    ("three sites", "model=effects K=2", "fits the rows of every site"),
    ("table", "held-out=0 partition=iid K=3", "equal clients"),
    ("images", "secure-sums=true unseen=2", "Leave out unseen and"),
    ("table", "secure-sums=true K=1", "need 2 to 100 clients"),
    ("three sites", "weights=uniform", "decoded into each site's count"),
    ("three sites", "per-round=2", "Leave out per-round and K"),
    ("three sites", "baselines=true", "Leave out baselines and"),
]


@pytest.mark.parametrize(("data", "words", "key", "value"), DEFAULTS)
def test_auto_becomes_what_the_manual_says(data, words, key, value):
    assert resolved(data, words)[key] == value


@pytest.mark.parametrize(("data", "words", "message"), REFUSALS)
def test_keys_that_do_not_go_together_are_refused(data, words, message, tmp_path):
    (draft := tmp_path / "draft.toml").write_text('[ill]\ncategories = ["no", "yes"]')
    with pytest.raises(InputError, match=message):
        resolved(data, words.replace("DRAFT", str(draft)))


def test_every_row_of_both_tables_has_a_case():
    assert defaults.TABLE.keys() == {key for _, _, key, _ in DEFAULTS}
    with mock.patch("fedgen_flwr.config.resolve.check_requirements") as check:
        resolved("declared", "epsilon=1")
    for _, row in requirements.refusals(*check.call_args.args):
        assert any(message in row for *_, message in REFUSALS), row


def test_too_many_unseen_clients_are_refused_under_epsilon_too():
    with pytest.raises(InputError, match="Lower K, unseen or n"):
        resolved("declared", "epsilon=1 schedule=epochs unseen=2")


def test_the_stored_keys_are_in_the_order_of_the_reference():
    keys = Keys.parse({"classes": "all", "strategy": "fedadam,fedavgm,fedprox,fedsam"})
    settings = resolve(keys, DataSummary((IMAGES,), IMAGES.schema), lambda *_: np.zeros(0))
    stored = resolved_keys(keys, settings, frozenset()).given
    assert len(stored.keys() & OWN_KEYS) > 2
    assert list(stored) == [name for name in DOCUMENTED if name in stored]
