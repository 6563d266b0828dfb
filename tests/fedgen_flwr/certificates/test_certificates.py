"""Certificates from real runs, against risks that are known in closed form."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from clients.data.dataset import Dataset, Labels
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from clients.protocol.data import Scaling
from clients.protocol.run import Partition
from fedgen_flwr import bounds
from fedgen_flwr.analysis.claims import certificates_of
from fedgen_flwr.certificates import evidence, linear
from fedgen_flwr.results.folder import Folder
from fedgen_flwr.statistics.margin_tails import CUTS, SCALES, SHIFTS
from tests.support import HOSPITALS, models, patients, run, small

TRIALS, DELTA, WIDTH = 1000, 0.05, 12
NOISY = {"update_noise": 0.3, "clip": 1.0}


def gaussian_clients(sizes, strengths, seed=0):
    """Rows x ~ N(±strength * e₀, I). Three axes keep them from being rescaled."""
    rng = np.random.default_rng(seed)
    y, owners = rng.integers(2, size=sum(sizes)), np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(y), WIDTH))
    x[:, 0] += (2 * y - 1) * np.asarray(strengths)[owners]
    return x.reshape(-1, 3, 4).astype(np.float32), y, np.char.zfill(owners.astype(str), 5)


def final_models(results):
    """All at once: `Results.model` opens a part for each."""
    from safetensors.numpy import load_file

    parts = [load_file(path) for path in results.path.glob("parts/*.safetensors")]
    numbers, stacked = (
        np.concatenate([part[name] for part in parts]) for name in ("modelled", "models")
    )
    return stacked[np.argsort(numbers)].astype(float)


def true_risks(results, strengths):
    """Return [runs, clients]: a linear rule errs with probability Φ(-strength * w₀ / |w|)."""
    w = final_models(results)
    return special.ndtr(-np.outer(w[:, 0] / np.linalg.norm(w, axis=1), strengths))


def failures(table, truth):
    return (table["value"] < truth[table["run"]]).groupby(table["name"]).mean()


def gutted_grids(run, whole=linear._grids):
    samples, complexity = whole(run)
    return samples, np.where(np.isfinite(complexity), np.log(DELTA), np.inf)


def allowed(trials=TRIALS):
    return stats.binom.ppf(0.999, trials, DELTA) / trials


@pytest.mark.parametrize(
    ("differing", "keys"),
    [
        (False, {}),
        (False, NOISY),
        (True, {"weights": "uniform"}),
        (True, {**NOISY, "weights": "size"}),
        (True, {**NOISY, "strategy": "relay", "weights": "uniform"}),
    ],
    ids=[
        "alike",
        "alike, noisy",
        "differing",
        "differing, by size, noisy",
        "differing, relay, noisy",
    ],
)
@pytest.mark.slow
def test_each_certificate_covers_the_true_risk_and_a_gutted_one_does_not(
    differing, keys, monkeypatch
):
    # Each trial draws 3 of 6,000 clients, so nearly all of its rows are new.
    rng = np.random.default_rng(1)
    kinds = rng.integers(3, size=6000) * differing
    sizes, strengths = np.array([48, 16, 120])[kinds], np.array([1.2, 0.3, 2.0])[kinds]
    R = 1 if keys == NOISY else 4  # Theorem 3.1 says something only of large shards
    study = partial(
        run, dataset=gaussian_clients(sizes, strengths), K=3, R=R, held_out=0.5, features=0,
        intercept=False, epochs=3, lr=0.05, baselines=False, nodes=1, **keys,
    )  # fmt: skip
    results = study(trials=TRIALS)
    members = results.clients["client"].astype(int).to_numpy().reshape(TRIALS, 3)
    weights = sizes[members] if keys.get("weights") == "size" else np.ones(members.shape)
    risks = np.take_along_axis(true_risks(results, strengths), members, axis=1)
    truth = np.average(risks, axis=1, weights=weights)
    assert results.runs["population_risk"].mean() == pytest.approx(truth.mean(), abs=0.01)

    table = results.certificates.dropna(subset="confidence")
    expected = {"holdout", "pac-bayes-linear", "pac-bayes-linear-randomised"}
    expected |= {"pac-bayes-trajectory"} if "clip" in keys else set()
    assert expected <= set(table["name"])
    randomised = table["name"] == "pac-bayes-linear-randomised"
    assert (failures(table[~randomised], truth) <= allowed()).all()
    assert (table.groupby("name")["value"].min() < 0.9).all()

    # The randomised classifier's true risk, from 1,500 new rows of each of its clients.
    w, mu = final_models(results), table[randomised]["mu"].to_numpy()[:, None]
    v, gibbs = w / np.linalg.norm(w, axis=1, keepdims=True), np.zeros(members.shape)
    for strength in np.unique(strengths):
        x = rng.normal(size=(1500, WIDTH)) + strength * np.eye(WIDTH)[0]
        mean = special.ndtr(-mu * (v @ x.T) / np.linalg.norm(x, axis=1)).mean(axis=1)
        gibbs += (strengths[members] == strength) * mean[:, None]
    gibbs = np.average(gibbs, axis=1, weights=weights)
    assert failures(table[randomised], gibbs).item() <= allowed()

    # Without the KL and confidence terms they fail.
    gutted = table.assign(value=evidence.values(table.assign(method="kl", complexity=0.0), 1.0))
    assert failures(gutted[randomised], gibbs).item() > 0.3
    assert (failures(gutted[~randomised], truth).drop("pac-bayes-linear") > 0.3).all()
    # The deterministic linear certificate chooses μ by those terms, so it is gutted beforehand.
    monkeypatch.setattr(linear, "_grids", gutted_grids)
    gutted = study(trials=100).certificates.query("name == 'pac-bayes-linear'")
    assert failures(gutted, truth).item() > 0.3

    if keys == NOISY:
        assert "pac-bayes-rounds" in set(table["name"])
        in_expectation = results.certificates.query("name == 'rate-distortion'")
        assert in_expectation["confidence"].isna().all()
        assert 0 < (truth - results.runs["empirical_risk"]).mean() < in_expectation["value"].min()


@pytest.mark.slow
def test_the_monte_carlo_certificate_covers_the_risk_averaged_over_the_noise():
    results = run(
        dataset=gaussian_clients([100] * 1000, [1.5] * 1000), K=1, R=1, features=0, epochs=1,
        intercept=False, update_noise=0.2, clip=0.3, repeats=10, trials=TRIALS, baselines=False,
        nodes=1,
    )  # fmt: skip
    truth = true_risks(results, [1.5]).reshape(TRIALS, 10).mean(axis=1)
    found = results.certificates.query("name == 'pac-bayes-rounds-mean'")["value"].to_numpy()
    assert (found < truth).mean() <= allowed()
    assert np.median(found) < 0.95
    gutted = results.runs.groupby("trial")["empirical_risk"].mean()
    assert (gutted < truth).mean() > 0.3


@pytest.mark.slow
def test_the_certificates_for_a_new_client_cover_at_their_rate():
    strengths = np.random.default_rng(2).uniform(0.2, 2.5, 4000)
    results = run(
        dataset=gaussian_clients([20] * 4000, strengths), K=2, R=1, unseen=40, features=0, epochs=2,
        intercept=False, trials=TRIALS, baselines=False, nodes=1,
    )  # fmt: skip
    risks, table = true_risks(results, strengths[:300]), results.certificates
    assert (
        failures(table.query("name == 'new-client-mean'"), risks.mean(axis=1)).item() <= allowed()
    )
    limits = table.query("name == 'new-client-quantile'")["value"].to_numpy()
    served = stats.binom.cdf(np.round(20 * limits)[:, None], 20, risks).mean(axis=1)
    assert (served < 0.9).mean() <= allowed()
    assert np.median(served) < 0.995
    assert set(table.query("name == 'new-client-mean'")["samples"]) == {40}


def test_the_linear_certificate_equals_the_formula_on_the_rows_own_margins():
    x, y, _ = gaussian_clients([3000], [2.5])
    results = run(dataset=(x, y), K=4, n=200, R=1, features=0, epochs=2, intercept=True)
    rows_of = deal_rows(
        Pool(Dataset(x, Labels.of(y), scaling=Scaling()), "all"), Partition(K=4, n=200), 0
    )
    rows = np.concatenate([rows_of(name, 200).train for name in results.clients["client"]])
    inputs, w = np.column_stack([x[rows].reshape(800, -1), np.ones(800)]), models(results)[0]
    margins = (2 * y[rows] - 1) * (inputs @ w) / np.linalg.norm(inputs, axis=1) / np.linalg.norm(w)
    best = min(bounds.linear_gibbs_risk(margins, mu, J=len(SHIFTS)).value for mu in SCALES)
    found = results.certificates.set_index("name")["value"]
    assert best <= found["pac-bayes-linear-randomised"] <= best + 1e-3
    assert found["pac-bayes-linear"] <= 2 * found["pac-bayes-linear-randomised"]


def test_the_learned_prior_counts_only_the_later_shards():
    table = small(K=8, n=100, R=10, lr=0.05).certificates.query("name == 'pac-bayes-linear'")
    assert table["samples"].item() in {800 - 80 * int(10 * cut) for cut in CUTS[1:]}


def test_unequal_clients_get_the_effective_sample_size_and_not_the_pooled_one():
    keys = {"features": 0, "R": 2, "baselines": False, "weights": "uniform"}
    results = run(dataset=patients((1000, 50)), **HOSPITALS, **keys)
    smallest = results.clients["held_out_rows"].min()
    expected = bounds.holdout_kl(results.runs["population_risk"][0], 2 * smallest).value
    assert results.certificates.set_index("name")["value"]["holdout"] == pytest.approx(expected)


@pytest.mark.parametrize("strategy", ["fedavg", "median"])
@pytest.mark.slow
def test_the_log_ratios_have_the_law_of_gaussian_noise(strategy):
    """With one client and one round, an update clipped to c has the log ratio N(κ, 2κ)."""
    results = small(
        K=1,
        R=1,
        lr=5,
        clip=1,
        update_noise=0.5,
        repeats=400,
        strategy=strategy,
        features=20,
        evaluate_every=0,
    )
    table = results.certificates.set_index("name")
    ratios = table.loc["pac-bayes-trajectory", "complexity"] - np.log(2 * np.sqrt(24))
    assert stats.kstest(ratios, stats.norm(2, 2).cdf).pvalue > 0.01
    paper = bounds.pac_bayes_rounds(ratios.iloc[0], 24, 1).value + results.runs["empirical_risk"][0]
    assert table.loc["pac-bayes-rounds", "value"].iloc[0] == pytest.approx(min(paper, 1), abs=1e-5)
    mean_risk = bounds.kl_inverse(results.runs["empirical_risk"].mean(), np.log(80) / 400).value
    assert table.loc["pac-bayes-rounds-mean", "value"] == pytest.approx(
        mean_risk + bounds.pac_bayes_rounds(2, 24, 1, 0.025).value
    )


@pytest.mark.slow
def test_the_mean_updates_log_ratio_allows_for_the_clients_weights():
    results = run(
        dataset=patients((300, 60)),
        **HOSPITALS,
        features=0,
        R=1,
        weights="size",
        update_noise=0.5,
        repeats=300,
        baselines=False,
        evaluate_every=0,
    )
    table, final = (
        results.certificates.query("name == 'pac-bayes-trajectory'"),
        final_models(results),
    )
    update = models(
        run(
            dataset=patients((300, 60)),
            **HOSPITALS,
            features=0,
            R=1,
            weights="size",
            baselines=False,
        )
    )[0]
    shares = results.clients["train_rows"][:2] / results.runs["train_rows"][0]
    scale = 0.5 * np.linalg.norm(shares)
    expected = (stats.norm.logpdf(final, update, scale) - stats.norm.logpdf(final, 0, scale)).sum(
        axis=1
    )
    np.testing.assert_allclose(
        table["complexity"] - np.log(2 * np.sqrt(table["samples"])), expected, rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize(
    ("keys", "absent", "reason"),
    [
        ({"passes": 2, **NOISY}, "pac-bayes-rounds", "disjoint shards"),
        ({"strategy": "relay", **NOISY}, "pac-bayes-rounds", "side by side"),
        ({"R": 5, **NOISY}, "rate-distortion", "which R divides"),
        ({"update_noise": 0.3}, "rate-distortion", "needs clip"),
        ({"unseen": 5}, "new-client-quantile", "needs 29 unseen clients"),
        ({"K": 1, "n": 6}, "pac-bayes-linear", "at least 8"),
    ],
)
def test_a_certificate_whose_condition_fails_is_withheld_with_the_reason(keys, absent, reason):
    results = small(**keys)
    assert absent not in set(results.certificates["name"])
    assert results.withheld["reason"].str.contains(reason).any()


def test_reused_shards_and_a_first_model_leave_only_the_zero_prior():
    for keys in ({"passes": 2}, {"init": small().path, **NOISY}):
        table = small(**keys).certificates.set_index("name")
        assert table.loc["pac-bayes-linear", "samples"] == 96
        assert "pac-bayes-trajectory" not in table.index


def test_a_first_model_from_other_data_voids_the_certificates():
    keys = {**HOSPITALS, "features": 0, "baselines": False}
    results = run(dataset=patients(seed=1), init=run(dataset=patients(), **keys).path, **keys)
    assert results.certificates.empty
    assert results.withheld["reason"].str.contains("may have been fitted").any()


@pytest.mark.slow
def test_buffers_and_unbounded_losses_are_not_certified():
    network = run(model="resnet8", K=2, n=8, R=1, classes="1,6", update_noise=0.01)
    assert network.certificates["name"].tolist() == ["holdout"]
    assert "normalisation statistics" in network.withheld["reason"][0]
    regression = run(dataset="synthetic-regression", model="linear")
    assert regression.certificates.empty
    assert "unbounded" in regression.withheld["reason"][0]


def test_a_picked_run_pays_for_the_choice_and_a_key_turns_certificates_off():
    results = small(R=[1, 2], trials=3)
    row, picked = results.runs.iloc[2], certificates_of(results, 2).set_index("name")
    errors = round(row["population_risk"] * row["held_out_rows"])
    assert picked["if_picked"]["holdout"] == pytest.approx(
        stats.beta.ppf(1 - 0.05 / 6, errors + 1, row["held_out_rows"] - errors)
    )
    assert picked["vacuous"]["pac-bayes-linear"]
    off = small(R=[1, 2], trials=3, certificates=False)
    assert off.certificates.empty
    pd.testing.assert_frame_equal(off.runs, Folder(results.path).read_table("runs"))
