"""Secure sums: the total is the plain one, and nothing less can be read."""

from dataclasses import replace
from fractions import Fraction
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from clients import node
from clients.protection import masks
from clients.protocol import fixed_point
from clients.protocol.messages import MaskedReply, Masking, MaskIsUsed
from fedgen_flwr import InputError, RunError
from strategies import secure_sums, strategy
from tests.support import HOSPITALS, models, patients, run, small
from tests.wards import SITES

MODELS = {
    "logistic": {"model": "logistic"},
    "svm": {"features": 100},
    "mlp": {"model": "mlp", "hidden": "16", "device": "cpu"},
}


@given(st.lists(st.floats(-1e17, 1e17), min_size=3, max_size=8), st.sampled_from([2, 4]))
def test_fixed_point_sums_equal_exact_fractions(values, words):
    numbers = [fixed_point.encode(np.array([value]), words) for value in values]
    noise = np.full((1, words), 2**64 - 1, np.uint64)  # which carries through every word
    total = reduce(fixed_point.add, [noise, *numbers, fixed_point.negative(noise)])
    exact = float(sum(map(Fraction, values)))
    assert fixed_point.decode(total)[0] == pytest.approx(exact, rel=1e-15, abs=1e-18)


@pytest.fixture
def totals(monkeypatch):
    """Each round's mean model and mean sums, as the server has them before its step."""
    found, settle = [], strategy.settle

    def noting(stack, request, reply, measure):
        if reply.models is not None:
            sent = [np.ravel(sums[name]) for sums in reply.sent for name in sorted(sums)]
            weight = request.assignments.weight.sum() / len(request.runs)
            found.append(np.concatenate([reply.models.ravel(), *sent]) / weight)
        return settle(stack, request, reply, measure)

    monkeypatch.setattr(strategy, "settle", noting)
    return found


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_each_rounds_total_and_every_figure_equal_the_plain_ones(sites, totals, name):
    keys = MODELS[name] | {"R": 4, "trials": 2, "baselines": False}
    masked = sites.hold(patients()).study(**keys)
    plain = sites.hold(patients(), {"secure_sums": []}).study(**keys)
    assert len(totals) == 8
    np.testing.assert_allclose(totals[:4], totals[4:], rtol=0, atol=1e-6)
    for table in ("runs", "rounds", "certificates"):
        found = getattr(masked, table).select_dtypes("number")
        found = found.drop(columns="bytes_sent", errors="ignore")
        pd.testing.assert_frame_equal(found, getattr(plain, table)[found.columns], atol=1e-6)
    assert "population_auc" in masked.runs
    assert not {"auc", "sensitivity"} & set(masked.clients)


@pytest.mark.parametrize(
    "keys",
    [
        {"update_noise": 0.1, "clip": 1.0, "repeats": 2},
        {"strategy": "fednova,fedadam", "lr": [0.1, 0.3], "tune": "lr", "R": 4},
        {"personalise": "finetune", "held_out": "checkpoint", "nodes": 2},
        {"model": "resnet8", "features": 4000, "normalisation": "estimate", "epochs": 1, "R": 2},
    ],
    ids=["noise", "tune", "personal", "buffers"],
)
def test_a_simulation_gives_the_plain_figures(keys):
    masked, plain = small(**keys, secure_sums=True), small(**keys)
    np.testing.assert_allclose(models(masked), models(plain), atol=1e-6)
    for table in ("runs", "certificates"):
        found = getattr(masked, table).select_dtypes("number")
        found = found.drop(columns="bytes_sent", errors="ignore")
        pd.testing.assert_frame_equal(found, getattr(plain, table)[found.columns], atol=1e-6)
    assert (masked.runs["bytes_sent"] > 2 * plain.runs["bytes_sent"]).all()


@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_a_regression_in_large_or_small_units_is_the_plain_one(unit):
    table = patients().assign(
        age=lambda rows: rows["age"] * unit, marker=lambda r: r["marker"] * 1e9
    )
    keys = {"dataset": table, "model": "linear", **HOSPITALS, "label_column": "age"}
    np.testing.assert_allclose(models(run(**keys, secure_sums=True)), models(run(**keys)), 1e-5)


def test_an_overflow_ends_its_run_and_is_never_a_wrong_sum():
    table = patients().assign(age=lambda rows: rows["age"] * 1e12)
    with pytest.raises(RunError, match="too large for secure sums"):
        run(dataset=table, model="linear", **HOSPITALS | {"label_column": "age"}, secure_sums=True)
    keys = {"dataset": "synthetic-regression", "model": "linear", "lr": [0.01, 50], "K": 3}
    assert run(**keys, secure_sums=True).runs["status"].tolist() == ["finished", "diverged"]


def masked_replies(sites):
    return [pair for pair in sites.heard.pairs() if isinstance(pair[1], MaskedReply)]


def looks_random(words):
    """Test each of a number's bytes by itself, as a small number has only zeros in its highest."""
    columns = np.ascontiguousarray(words).view(np.uint8).T
    chances = [stats.chisquare(np.bincount(column, minlength=256)).pvalue for column in columns]
    return min(chances) > 1e-9


def test_one_reply_and_two_look_random_and_no_stream_is_used_twice(sites, monkeypatch):
    streams, make = [], masks._stream
    monkeypatch.setattr(masks, "_stream", lambda *a: streams.append(s := make(*a)) or s)
    for _ in range(2):
        sites.hold(patients()).study(R=3, features=100)
    *_, (_, north), (_, south), (_, west) = masked_replies(sites)
    assert looks_random(north.words)
    assert looks_random(two := fixed_point.add(north.words, south.words))
    assert not looks_random(fixed_point.add(two, west.words))
    # Two studies of five exchanges among three pairs; each stream is known to its own pair alone.
    uses = pd.Series([stream[:2].tobytes() for stream in streams]).value_counts()
    assert (len(uses), set(uses)) == (2 * 5 * 3, {2})
    assert set(north.by_site.scores["held out"].losses) == {"risk"}
    assert not north.by_site.scores["held out"].counts


def differently_rounded(monkeypatch, times):
    """Let a node's next replies differ in their last digits, as a GPU's can."""
    play, left = node.play_round, [times]

    def play_round(*arguments):
        reply = play(*arguments)
        if left[0] and reply.models is not None:
            reply.models *= 1 + 1e-12
            left[0] -= 1
        return reply

    monkeypatch.setattr(node, "play_round", play_round)


def test_a_site_masks_no_second_plaintext_under_an_identifier(sites, monkeypatch):
    sites.hold(patients()).study(R=2, features=20)
    request, reply = masked_replies(sites)[3]
    np.testing.assert_array_equal(sites.hold(patients()).ask_north(request).words, reply.words)
    differently_rounded(monkeypatch, 2)
    assert sites.ask_north(request) == MaskIsUsed()
    assert sites.ask_north(replace(request, masking=Masking("new", "north"))).words.size


def test_the_server_then_repeats_the_exchange_everywhere(sites, monkeypatch):
    expected = sites.hold(patients()).study(R=2, features=20)
    used = masked_replies(sites)[3][0].masking.identifier
    identifiers = iter(["scaling", used, *"abc"])
    monkeypatch.setattr(secure_sums, "new_identifier", lambda: next(identifiers))
    differently_rounded(monkeypatch, 1)
    np.testing.assert_allclose(models(sites.study(R=2, features=20)), models(expected), atol=1e-6)
    assert sum(reply == MaskIsUsed() for _, reply in sites.heard.pairs()) == 1


def test_masks_that_do_not_cancel_are_noticed(sites):
    sites.hold(patients()).study(R=2, features=20)
    (request, north), (_, south), (_, west) = masked_replies(sites)[3:6]
    assert secure_sums.total([north, south, west])
    other = sites.ask_north(replace(request, masking=Masking("another", "north")))
    with pytest.raises(RunError, match="did not cancel"):
        secure_sums.total([other, south, west])


@pytest.mark.slow
def test_a_site_that_only_evaluates_stands_outside_the_list(sites):
    table, keys = patients((160, 140, 120, 90)), {"model": "logistic", "R": 4}
    real = sites.hold(table, east={"role": "unseen"}).study(
        sites=",".join([*SITES, "east"]), **keys
    )
    plain = run(dataset=table, **HOSPITALS, **keys, unseen_clients="east", min_count=5)
    figures = ["population_risk", "unseen_risk", "unseen_auc", "unseen_auc_se", "unseen_loss"]
    np.testing.assert_allclose(real.runs[figures], plain.runs[figures], atol=1e-6)
    assert real.report().exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy": "median"}, "each client's own model"),
        ({"strategy": "relay"}, "each client's own model"),
        ({"weights": ["size", "uniform"]}, "same clients and weights"),
        ({"partition": "iid", "K": [3, 4]}, "same clients and weights"),
    ],
)
def test_what_needs_more_than_one_total_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(dataset=patients(), **HOSPITALS, secure_sums=True, **keys)
