"""Secure sums: the total is the plain one, and nothing less can be read."""

from dataclasses import replace
from fractions import Fraction
from functools import reduce
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from clients import node
from clients.protection import masks
from clients.protection.records import Records
from clients.protocol import fixed_point
from clients.protocol.messages import MaskedReply, Masking, MaskIsUsed
from fedgen_flwr import InputError, RunError
from strategies import secure_sums, strategy
from tests.support import DECLARED, HOSPITALS, models, patients, run, small
from tests.wards import OPEN, SITES, totals_heard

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
        if "model" in reply.sums[0]:
            groups = [sums.get(group, {}) for sums in reply.sums for group in ("model", "sent")]
            sums = [np.ravel(group[name]) for group in groups for name in sorted(group)]
            weight = request.assignments.weight.sum() / len(request.runs)
            found.append(np.concatenate(sums) / weight)
        return settle(stack, request, reply, measure)

    monkeypatch.setattr(strategy, "settle", noting)
    return found


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_each_rounds_total_and_every_figure_equal_the_plain_ones(sites, totals, name):
    keys = MODELS[name] | {"R": 4, "trials": 2, "baselines": False}
    masked = sites.hold(patients(), {"min_count": 1}).study(**keys)  # for the same solver
    plain = sites.hold(patients(), OPEN).study(**keys)
    assert len(totals) == 8
    np.testing.assert_allclose(totals[:4], totals[4:], rtol=0, atol=1e-6)
    # Each held-out row weighs exactly 1, and the AUC comes from merged bins.
    for figure in ("population_risk", "population_auc", "population_sensitivity", "empirical_risk"):
        np.testing.assert_allclose(masked.runs[figure], plain.runs[figure], atol=0.01)
    assert masked.clients.loc[:, "empirical_risk":].isna().all(axis=None)
    assert not masked.runs.filter(regex="_p\\d\\d$|weighted").size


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
        found, expected = getattr(masked, table), getattr(plain, table)
        if table == "certificates":  # under masks, this one has no learned prior
            found, expected = (
                own[~own["name"].str.startswith("pac-bayes-linear")].reset_index()
                for own in (found, expected)
            )
        found = found.select_dtypes("number").drop(columns=["bytes_sent", "index"], errors="ignore")
        pd.testing.assert_frame_equal(found, expected[found.columns], atol=1e-6)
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
    # Two studies of ten exchanges among three pairs; each stream is known to its own pair alone.
    uses = pd.Series([stream[:2].tobytes() for stream in streams]).value_counts()
    assert (len(uses), set(uses)) == (2 * 10 * 3, {2})
    assert north.plain.by_client.keys() == {"job", "rows"}


def differently_rounded(monkeypatch, times):
    """Let a node's next replies differ in their last digits, as a GPU's can."""
    play, left = node.play_round, [times]

    def play_round(*arguments):
        reply = play(*arguments)
        if left[0] and "model" in reply.sums[0]:
            reply.sums[0]["model"]["sum"] *= 1 + 1e-12
            left[0] -= 1
        return reply

    monkeypatch.setattr(node, "play_round", play_round)


def test_a_site_masks_no_second_plaintext_under_an_identifier(sites, monkeypatch):
    sites.hold(patients()).study(R=2, features=20)
    request, reply = masked_replies(sites)[15]
    np.testing.assert_array_equal(sites.hold(patients()).ask_north(request).words, reply.words)
    differently_rounded(monkeypatch, 2)
    assert sites.ask_north(request) == MaskIsUsed()
    assert sites.ask_north(replace(request, masking=Masking("new", "north"))).words.size


def test_the_server_then_repeats_the_exchange_everywhere(sites, monkeypatch):
    expected = sites.hold(patients()).study(R=2, features=20)
    used = masked_replies(sites)[15][0].masking.identifier
    identifiers = iter(["counts", "scaling", "the", "table's", "three", used, *"abcd"])
    monkeypatch.setattr(secure_sums, "new_identifier", lambda: next(identifiers))
    differently_rounded(monkeypatch, 1)
    np.testing.assert_allclose(models(sites.study(R=2, features=20)), models(expected), atol=1e-6)
    assert sum(reply == MaskIsUsed() for _, reply in sites.heard.pairs()) == 1


def test_masks_that_do_not_cancel_are_noticed(sites):
    sites.hold(patients()).study(R=2, features=20)
    (request, north), (_, south), (_, west) = masked_replies(sites)[15:18]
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
    for figures, slack in ((["unseen_risk", "unseen_loss"], 1e-6), (["unseen_auc"], 0.01)):
        np.testing.assert_allclose(real.runs[figures], plain.runs[figures], atol=slack)
    assert real.report().exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy": "median"}, "each client's own model"),
        ({"strategy": "relay"}, "each client's own model"),
        ({"n": [20, 40], "weights": "size"}, "same clients and weights"),
        ({"partition": "iid", "K": [3, 4]}, "same clients and weights"),
    ],
)
def test_what_needs_more_than_one_total_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(dataset=patients(), **HOSPITALS, secure_sums=True, **keys)


def test_many_counts_by_site_fit_the_total_of_a_rare_outcome(sites):
    table = patients((331, 207, 163))
    table["ill"] = np.where(np.random.default_rng(0).random(len(table)) < 0.04, "yes", "no")
    results = sites.hold(table).study(model="logistic", classes="no,yes")
    _, (total,) = totals_heard(sites.heard)[-1]
    errors = total["population/risk"]["risk"]
    held, trained = results.clients[["held_out_rows", "train_rows"]].T.to_numpy()
    own = [next(iter([e for e in sites.log(s) if "own" in e][-1]["own"].values())) for s in SITES]
    true = np.round([figures["held-out risk"] for figures in own] * held)
    assert errors == true.sum() > 2  # to the last bit

    def fitting(weights):
        counts = np.array([*product(range(12), repeat=3)])
        return counts[np.abs((counts - true) @ weights) < 1e-9]

    assert len(fitting(trained / held)) == 1  # so the weights of the plain figure would tell
    assert all(len(set(counts)) == errors + 1 for counts in fitting(np.ones(3)).T)
    # What counts rows by class is whole too, so it has no weights to be decoded by.
    counts = [total["population/constant guess"]["classes"], total["population/auc"]["counts"]]
    counts += total["population/sensitivity"].values()
    assert not any((own % 1).any() for own in counts)


def test_the_certificate_allows_for_a_small_site_that_holds_out_more_than_its_share(sites):
    results = sites.hold(patients((400, 300, 22))).study(model="logistic", **DECLARED)
    held, trained = results.clients[["held_out_rows", "train_rows"]].T.to_numpy()
    assert (held[2], trained[2]) == (10, 12)
    errors = round(results.runs["population_risk"][0] * held.sum())
    pooled = stats.beta.ppf(0.95, errors + 1, held.sum() - errors)
    most = (trained / trained.sum() * held.sum() / held).max()
    assert results.certificates["value"][0] == pytest.approx(pooled * most)


def test_two_sites_mask_and_are_told_what_each_can_work_out(sites):
    policy = {"secure_sums": ["north", "south"]}
    results = sites.hold(patients((160, 140)), policy).study(sites="north,south", model="logistic")
    assert any("each can subtract its own" in note for note in results.summary["notes"])
    assert results.clients["risk"].isna().all()


def test_a_changed_key_is_refused_until_the_owner_accepts_it(sites):
    keys = {"R": 1, "features": 20}
    sites.hold(patients()).study(**keys)
    Records(sites.folder / "south").ledger_file.unlink()
    with pytest.raises(InputError, match="Site north: The key of site south is not the one"):
        sites.study(**keys)
    offered = sites.log()[-1]["kept_back"].split('"')[1]
    with pytest.raises(InputError, match="key of site south"):
        sites.hold(patients(), {"fingerprints": {"south": "0000"}}).study(**keys)
    assert sites.hold(patients(), {"fingerprints": {"south": offered}}).study(**keys).runs.size
