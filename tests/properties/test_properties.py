"""What must hold whatever the keys. These use the public interface alone, as a reader would."""

import re
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import stats

from tests.properties.federations import (
    COMBINATIONS,
    LINEAR_MODELS,
    MLP,
    TREES,
    Federation,
    first_that_runs,
    pick,
    random_keys,
)
from tests.support import command, models, run

SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 3)) for seed in COMBINATIONS]
FRESH_ROWS = 20_000
SENTENCE = re.compile(
    r"With 95% confidence, this model errs on at most ([\d.]+)% of ((?:the rows of )?new .*?)\."
)


def shares_as_worded(words, results, federation):
    """Return each site's share of the new rows that a reader of these words would draw."""
    dealt = results.model().card.trained_on[-1]
    if dealt.deal.partition != "natural":  # every simulated client has rows of all sites
        return federation.sizes
    if "every client counts the same" in words:
        return dict.fromkeys(dealt.clients, 1)
    if "counts by its number of training" in words:
        return dict(zip(dealt.clients, dealt.rows, strict=True))
    return {site: federation.sizes[site] for site in dealt.clients}


def guarantee_and_truth(seed):
    rng = np.random.default_rng([0, seed])
    federation = Federation.random(rng)
    data = federation.keys(rng)
    picking = pick(rng, {}, {}, {"lr": [0.03, 0.3]}, {"lr": [0.03, 0.3], "tune": "lr"})
    _, results = first_that_runs(
        lambda: data | random_keys(rng, *LINEAR_MODELS, MLP, *[TREES] * 4) | picking
    )
    leading = results.headline()["guarantee"][0]
    if not (found := SENTENCE.match(leading)):
        assert federation.visits > 1, leading
        return None
    shares = pd.Series(shares_as_worded(found[2], results, federation))
    counts = rng.multinomial(FRESH_ROWS, shares / shares.sum())
    fresh = pd.concat(
        federation.rows(rng, *site) for site in zip(shares.index, counts, strict=True)
    )
    return float(found[1]) / 100, 1 - results.estimator().score(fresh, fresh["outcome"])


@pytest.mark.slow
def test_the_leading_sentence_holds_on_fresh_rows_drawn_as_it_words_it():
    bounds, truths = np.array([*filter(None, map(guarantee_and_truth, COMBINATIONS))]).T
    misses, allowed = (truths > bounds).sum(), stats.binom.ppf(0.99, len(bounds), 0.05)
    print(f"{misses} misses in {len(bounds)} guarantees; {allowed:.0f} are allowed")
    assert misses <= allowed
    assert np.median(bounds - truths) < 0.2  # or a bound of 100% would pass


SWEEPS = (
    {"weights": ["uniform", "size"]}, {"R": [2, 4]}, {"n": [15, 25]}, {"seed": [1, 2]},
    {"held_out": [0.3, "plan"], "n": 0}, {"class_weight": ["none", "balanced"]},
    {"clip": [0.0, 0.5]}, {"partition": ["natural", "iid"]}, {"K": [1, 2]},
)  # fmt: skip
METHODS = ({"strategy": ["fedavg", "fednova"]}, {"model": ["svm", "logistic"], "features": 0})


def numbers(table, *extra):
    """Return a table's figures without its run numbers and its keys, in a fixed order."""
    table = table.drop(columns=["run", *extra], errors="ignore").dropna(axis=1, how="all")
    return table.select_dtypes("number").reset_index(drop=True).sort_index(axis=1)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_figure_of_a_sweep_equals_that_of_its_setting_alone(seed):
    rng = np.random.default_rng([1, seed])
    data = Federation.random(rng).keys(rng) | {"trials": 2, "baselines": True}
    sweeps = SWEEPS[seed % len(SWEEPS)] | pick(rng, *METHODS)
    keys, whole = first_that_runs(lambda: random_keys(rng) | data | sweeps)
    key, method = (key for key in sweeps if isinstance(sweeps[key], list))
    for value in sweeps[key]:
        assert_as_alone(whole, keys, {key: value, method: pick(rng, *sweeps[method])})


def assert_as_alone(whole, keys, values):
    # A setting that gets SGD only for the sake of the others says so, and how to repeat it.
    advised = dict(re.findall(r"by itself, add (\w+)=(\w+)", " ".join(whole.summary["notes"])))
    if (keys := keys | values).get("model") == "logistic":
        keys = {key: keys[key] for key in keys.keys() - {"features", "gamma"}} | advised
    alone = run(**keys)

    def own(table):
        return table[np.all([table[k].astype(str) == str(v) for k, v in values.items()], axis=0)]

    for name in ("runs", "clients", "certificates", "baselines"):
        if len(expected := getattr(alone, name)):
            found, expected = (numbers(t, *values) for t in (own(getattr(whole, name)), expected))
            shared = found.columns.intersection(expected.columns)
            assert {"value", "risk", "population_risk"} & set(shared)
            # Rounding can move a row's margin into the next bin of a certificate's histogram.
            atol = 1e-4 if name == "certificates" else 1e-8
            pd.testing.assert_frame_equal(
                found[shared], expected[shared], check_dtype=False, atol=atol
            )

    method = own(whole.methods()).iloc[0]
    for end in ("", "_low", "_high"):
        figure = f"population_risk{end}"
        assert method[figure] == pytest.approx(alone.means()[figure][0], nan_ok=True)
    for kind, rows in alone.baselines.groupby("baseline") if len(alone.baselines) else ():
        weights = rows["train_rows"] if alone.config["weights"] == "size" else 1 + 0 * rows["risk"]
        sums = pd.DataFrame({"risk": rows["risk"] * weights, "all": weights}).groupby(rows["trial"])
        by_trial = sums["risk"].sum() / sums["all"].sum()
        assert method[f"{kind}_risk"] == pytest.approx(by_trial.mean())


EQUAL_STEPS = {"n": 20, "held_out": 0.2, "class_weight": "none", "per_round": 0, "faulty": 0}
NO_MASKS = {"secure_sums": False}  # for methods that need each client's own model or state
ONE_ROUND = {"R": 1, "passes": 1}
NOISE = {"update_noise": 0.05, "clip": 0.5}
SAME_IN_THEORY = (
    # what the two have in common, and then each one's own keys
    (EQUAL_STEPS, {"strategy": "fedavg"}, {"strategy": "fednova"}),
    (EQUAL_STEPS | NOISE, {"strategy": "fedavg"}, {"strategy": "fednova"}),
    ({"n": 20, "held_out": 0.2}, {"weights": "uniform"}, {"weights": "size"}),
    ({}, {"strategy": "fedavg", "proximal": 0.3}, {"strategy": "fedprox", "mu": 0.3}),
    ({}, {"strategy": "fedavg"}, {"strategy": "fedavgm", "server_momentum": 0}),
    (NO_MASKS | {"K": 1, "per_round": 0}, {"strategy": "fedavg"}, {"strategy": "relay"}),
    (NO_MASKS | {"K": 2, "weights": "uniform"}, {"strategy": "fedavg"}, {"strategy": "median"}),
    (NO_MASKS | ONE_ROUND, {"strategy": "fedavg"}, {"strategy": "scaffold"}),
    (NO_MASKS | {"K": 1, "per_round": 0}, {"strategy": "fedavg"}, {"strategy": "scaffold"}),
    (ONE_ROUND | {"epochs": 2, "per_round": 0}, {"schedule": "shards"}, {"schedule": "epochs"}),
)


@pytest.mark.parametrize("seed", SEEDS)
def test_methods_that_coincide_in_theory_coincide_here(seed):
    rng = np.random.default_rng([2, seed])
    # `n` counts patients, so copies of their rows would give the clients unequal steps.
    data = replace(Federation.random(rng), copies=1).keys(rng)
    common, one, other = SAME_IN_THEORY[seed % len(SAME_IN_THEORY)]
    smooth = {"model": "logistic", "solver": "sgd", "lr": 0.05}  # a hinge would magnify rounding
    keys, first = first_that_runs(lambda: data | random_keys(rng, smooth) | common | one)
    second = run(**{key: keys[key] for key in keys.keys() - one.keys()} | other)
    np.testing.assert_allclose(models(second), models(first), atol=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_predict_the_estimator_and_onnx_agree(seed, tmp_path):
    rng = np.random.default_rng([3, seed])
    federation = Federation.random(rng)
    data, families = (
        federation.keys(rng),
        (*LINEAR_MODELS * 4, *[TREES] * 20, MLP),
    )  # a network exports slowly
    _, results = first_that_runs(lambda: data | random_keys(rng, *families))
    new = federation.rows(rng, "site 0", 60)
    new["band"] = [pick(rng, b, b.upper(), f" {b}\u00a0", "", "N/A", "other") for b in new["band"]]
    new.to_csv(tmp_path / "new.csv", index=False)

    estimator = results.estimator()
    scores, classes = estimator.decision_function(new), [str(name) for name in estimator.classes_]
    sure = np.abs(scores) > 1e-3
    printed = pd.DataFrame(command("predict", results.path, tmp_path / "new.csv", "--json").json)
    towards_positive = 1 if classes[1] == results.summary["classes"][1] else -1
    np.testing.assert_allclose(printed["score"], towards_positive * scores, atol=1e-5)
    assert list(printed["prediction"][sure]) == list(estimator.predict(new)[sure])

    assert command("export", results.path, tmp_path / "model.onnx").code == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {f"x{at}": new[f"x{at}"].to_numpy() for at in range(6)}
    inputs["band"] = new["band"].to_numpy(object)
    inputs["seen"] = new["seen"].to_numpy("datetime64[D]").astype(float)
    names = [output.name for output in session.get_outputs()]
    exported = dict(zip(names, session.run(names, inputs), strict=True))
    np.testing.assert_allclose(exported["output_scores"] @ [-1, 1], scores, atol=2e-4, rtol=1e-4)
    assert list(exported["output_label"][sure]) == list(printed["prediction"].astype(str)[sure])
    if hasattr(estimator, "predict_proba"):
        probabilities = estimator.predict_proba(new)
        np.testing.assert_allclose(exported["output_probability"], probabilities, atol=1e-4)
        np.testing.assert_allclose(printed[[f"probability_{c}" for c in classes]], probabilities)
    if "flagged" in printed:
        assert (
            list(exported["output_flagged"])
            == list(printed["flagged"])
            == list(estimator.flag(new))
        )
