"""What a node promises, whatever the server asks."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from clients.data.dataset import Dataset, Labels
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from clients.learners.encoders import Standardise
from clients.node import Node
from clients.protection.site import Site
from clients.protocol import codec
from clients.protocol.data import DataSpec, Scaling, Schema
from clients.protocol.errors import InputError
from clients.protocol.messages import Assignments, RoundRequest, Setup
from clients.protocol.model import Task, Training
from clients.protocol.run import Noise, Partition, Plugin, Run, dealt_names
from fedgen_flwr import Algorithm, Update

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(200, 5)).astype(np.float32), Labels.of(RNG.integers(2, size=200))
DEAL = Partition(K=2, n=30)


def ask(x, features, site=None, order="side by side"):
    dataset = Dataset(x, Y, scaling=Scaling())
    dataset = replace(dataset, fingerprint=dataset.digest())
    run = Run(Task((5,), 2), Training(features=features, gamma=0.2, epochs=5, lr=0.1), DEAL)
    two = np.ones(2, int)
    request = RoundRequest(
        setup=Setup(DataSpec(), Schema((5,), Y.names), (dataset.fingerprint,)),
        round=2,
        order=order,
        each_model=True,
        runs=(run,),
        models=np.full((1, features or 5), 0.01, np.float32),
        names=dealt_names(2),
        assignments=Assignments(0 * two, np.arange(2), 30 * two, 1.0 * two, 3 * two, two, two),
        scored=np.array([False]),
        received=({},),
        given=({},),
    )
    return request, Node(site or Site(), lambda _: dataset).answer(request)


@pytest.mark.parametrize("features", [0, 40, 600])
def test_nan_in_every_other_shard_changes_no_model(features, monkeypatch):
    # The encoder would fill a NaN in, as a missing value. Here it must reach the learner.
    monkeypatch.setattr(Standardise, "__call__", lambda _, x: x)
    rows_of = deal_rows(Pool(Dataset(X, Y, scaling=Scaling()), "all"), DEAL, 0)
    shard = np.concatenate([rows_of(name, 30).train[10:20] for name in dealt_names(2)])
    poisoned = np.full_like(X, np.nan)
    poisoned[shard] = X[shard]
    np.testing.assert_array_equal(
        [own["model"] for own in ask(poisoned, features)[1].models],
        [own["model"] for own in ask(X, features)[1].models],
    )
    poisoned = poisoned.copy()  # the node keeps the array that it was given
    poisoned[shard[0]] = np.nan
    assert ask(poisoned, features)[1].by_client["job"]["diverged"].tolist() == [True, False]


@pytest.mark.parametrize("order", ["side by side", "in turn"])
def test_training_changes_neither_the_request_nor_the_rows_and_repeats_exactly(order):
    rows = X.copy()
    (request, first), (_, second) = ask(rows, 600, order=order), ask(rows, 600, order=order)
    assert (request.models == np.float32(0.01)).all()
    np.testing.assert_array_equal(rows, X)
    assert codec.pack(first) == codec.pack(second)


def test_a_site_refuses_a_shard_below_its_minimum_whatever_the_server_checked():
    with pytest.raises(InputError, match="10 rows is below this site's min-rows=11"):
        ask(X, 0, Site(min_rows=11))


def test_the_codec_builds_only_the_protocols_types():
    request, _ = ask(X, 0)
    assert codec.unpack(codec.pack(request)).runs == request.runs
    with pytest.raises(KeyError, match="Site"):
        codec.unpack(codec.pack(Site()))


def test_the_client_app_imports_nothing_heavy():
    script = "import sys, json, fedgen_flwr.client_app; print(json.dumps(list(sys.modules)))"
    loaded = set(json.loads(subprocess.check_output([sys.executable, "-c", script])))
    assert "clients.node" in loaded
    assert not loaded & {
        "pandas",
        "pyarrow",
        "sklearn",
        "torch",
        "datasets",
        "ray",
        "numba",
        "matplotlib",
    }


class Summing(Algorithm):
    trains, sends_model = False, False

    def finish(self, job, trained):
        return Update(None, send={"labels": job.shard.y.sum()})


def test_an_algorithm_that_sends_no_model_reads_no_row_of_a_private_run():
    request, _ = ask(X, 0)
    dataset = Dataset(X, Y, scaling=Scaling(), fingerprint=request.setup.fingerprints[0])
    node = Node(Site(), lambda _: dataset)
    run = replace(
        request.runs[0], algorithm=Plugin("strategy", f"{__name__}:Summing"), sends_model=False
    )
    setup = replace(request.setup, data=DataSpec(is_private=True))
    request = replace(request, runs=(run,), setup=setup, each_model=False)
    assert node.answer(request).sums[0]["sent"]["labels"] > 0
    with pytest.raises(InputError, match="past the noise"):
        node.answer(replace(request, runs=(replace(run, noise=Noise(1.0, 50.0)),)))
