"""Ordinary uses that a user must get right results from, or be told why not."""

import io
import multiprocessing
import unicodedata

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import fedgen_flwr
from fedgen_flwr import InputError
from fedgen_flwr.study.planner import Planner
from fedgen_flwr.study.recorder import RecordedStudy
from tests.support import HOSPITALS, command, models, patients, run, small

NETWORK = {"K": 4, "n": 20, "R": 1, "device": "cpu"}


def test_fednova_on_equal_clients_is_fedavg_also_with_noise_and_clipping():
    keys = {"model": "logistic", "K": 4, "R": 3, "update_noise": 0.05, "clip": 0.5}
    fedavg, fednova = models(run(strategy="fedavg,fednova", **keys))
    np.testing.assert_allclose(fednova, fedavg, atol=1e-5)


@pytest.mark.parametrize(
    ("strategy", "local", "is_warned"),
    [("scaffold", "adam", True), ("fedavg", "adam", False), ("scaffold", "frozen", False)],
)
def test_a_method_that_assumes_plain_steps_warns_of_another_optimizer(strategy, local, is_warned):
    keys = {"model": "tests.plugins:smooth_perceptron", "local": f"tests.plugins:{local}"}
    warnings = run(**NETWORK, **keys, strategy=strategy).summary["warnings"]
    assert any("assumes plain SGD steps" in text for text in warnings) == is_warned


def test_forked_nodes_draw_differently_from_numpys_global_generator():
    keys = {"model": "mlp", "hidden": "2", "strategy": "tests.plugins:GlobalNoise"}
    assert models(run(**NETWORK, **keys, nodes=2))[0, 0] == 4


def risk_of_an_mlp(seed):
    return run(**NETWORK, model="mlp", hidden="4", seed=seed, nodes=2).runs["population_risk"][0]


@pytest.mark.slow
def test_a_network_trains_inside_a_pool():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(risk_of_an_mlp, [1]) == [pytest.approx(risk_of_an_mlp(1), abs=0.01)]


def test_lazy_layers_train_and_drawn_buffers_are_no_pretraining():
    lazy = run(model="tests.plugins:lazy", K=2, R=2, epochs=10, device="cpu")
    assert lazy.runs["population_risk"][0] < 0.3
    drawn = run(**NETWORK, model="tests.plugins:with_drawn_buffers")
    assert not drawn.summary["unknown_history"]
    assert "holdout" in set(drawn.certificates["name"])


def test_onnx_reads_every_spelling_and_a_missing_date_as_fedgen_does(tmp_path):
    rng = np.random.default_rng(0)
    kinds = ["≥30 kg/m²", "no\u00a0reply", "Café", "ﬁrst ½", "37 ℃", "한글", "Ärger"]
    table = pd.DataFrame({"kind": rng.choice(kinds, 600), "days": rng.integers(18000, 19000, 600)})
    table["seen"] = table.pop("days").to_numpy("datetime64[D]").astype(str)
    table.loc[::7, "seen"] = "1900-01-01"
    table["y"] = table["kind"].isin(kinds[::2]) ^ (table["seen"] < "2019-08")
    results = run(dataset=table, model="logistic", missing="seen=1900-01-01")
    assert command("export", results.path, tmp_path / "model.onnx").code == 0

    forms = [
        unicodedata.normalize(f, kind) for kind in kinds for f in ("NFC", "NFD", "NFKC", "NFKD")
    ]
    forms += [*(kind.upper() for kind in kinds), *(f"\u2003{kind}\u00a0" for kind in kinds), "Cafe"]
    new = pd.DataFrame({"kind": forms, "seen": np.resize(["1900-01-01", "2020-05-01"], len(forms))})
    inputs = {"kind": new["kind"].to_numpy(object)}
    inputs["seen"] = new["seen"].to_numpy("datetime64[D]").astype(float)
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["output_scores"], inputs)
    expected = results.estimator().decision_function(new)
    np.testing.assert_allclose(scores[:, 1], expected, atol=1e-4)
    as_dates = new.assign(seen=pd.to_datetime(new["seen"]))
    np.testing.assert_allclose(results.estimator().decision_function(as_dates), expected)


def test_predict_flags_unusual_rows_and_carries_the_other_columns(tmp_path):
    results = run(dataset=patients(), **HOSPITALS, model="logistic")
    new = patients((30,), seed=1).drop(columns="site")
    new.insert(0, "Patient No", [f"{row:05}" for row in new.index])
    new["score"] = "=1+1"
    new.loc[3, "age"] = 610
    new.loc[30] = {"Patient No": "Total", "age": new["age"].sum(), "marker": new["marker"].sum()}
    new.to_csv(path := tmp_path / "new.csv", index=False)

    outcome = command("predict", results.path, path)
    printed = pd.read_csv(io.StringIO(outcome.out), dtype=str, keep_default_na=False)
    assert list(printed["Patient No"]) == list(new["Patient No"])
    assert printed["score_given"][0] == "'=1+1"
    flagged = printed[printed["unusual_inputs"] != ""]
    assert dict(zip(flagged["row"], flagged["unusual_inputs"], strict=True)) == {
        "5": "age",
        "32": "age marker",
    }
    assert "2 of 31 rows" in outcome.err


@pytest.mark.parametrize(
    "keys",
    [
        {"R": 10**8},
        {"passes": 10**8},
        {"R": 10, "passes": 10**6},
        {"epochs": 10**8},
        {"R": 10**6, "schedule": "epochs", "trials": 1000},
    ],
)
def test_endless_training_is_refused_with_the_limit(keys):
    with pytest.raises(InputError, match=r"(up to|the limit is) \d+,000"):
        small(**keys)


def interrupt(*_, **__):
    raise KeyboardInterrupt


def test_ctrl_c_advises_a_resume_only_if_there_is_something_to_resume(monkeypatch):
    with monkeypatch.context() as early:
        early.setattr(Planner, "__init__", interrupt)
        assert "resume" not in (outcome := command("run", "features=0")).err
        assert (outcome.code, "Nothing was trained" in outcome.err) == (130, True)
    monkeypatch.setattr(RecordedStudy, "on_round", interrupt)
    printed = command("run", "features=0").err
    assert f"fedgen resume {fedgen_flwr.load().path}" in printed


def test_leaving_each_site_out_encodes_each_scaling_once_even_if_not_all_fit(monkeypatch):
    from clients.learners.encoders import MixedFeatures

    encoded, encode = [], MixedFeatures.__call__
    monkeypatch.setattr(
        MixedFeatures, "__call__", lambda self, x: encoded.append(len(x)) or encode(self, x)
    )
    keys = {"dataset": patients((500, 500, 500, 500)), **HOSPITALS, "unseen": "each", "nodes": 1}
    tight = run(**keys, memory=0.06)  # room for the features of one scaling, and not of four
    assert sum(encoded) < 4 * 2100
    np.testing.assert_array_equal(models(tight), models(run(**keys)))


def test_a_few_new_dates_are_read_as_the_training_rows_were_written():
    days = pd.date_range("2021-01-01", periods=400)
    table = pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "y": days.day_of_year + 0.0})[:360]
    model = run(dataset=table, model="linear").estimator()
    assert model.predict(pd.DataFrame({"day": ["01/02/2021"]})) == pytest.approx([32], abs=0.01)


def test_an_exact_logistic_regression_goes_on_with_new_rows_and_evaluate_says_what_it_checked(
    tmp_path,
):
    patients().to_csv(path := tmp_path / "first.csv", index=False)
    first = run(dataset=path, **HOSPITALS, model="logistic")
    second = run(dataset=patients(seed=1), **HOSPITALS, model="logistic", init=first.path, lr=1e-9)
    np.testing.assert_allclose(models(second), models(first), atol=1e-6)
    assert "trained on other data" in command("evaluate", second.path, path).out
