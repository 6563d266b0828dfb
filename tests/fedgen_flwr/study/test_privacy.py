"""The key `epsilon`: what a study claims, refuses and stores."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedgen_flwr
from clients.learners.logistic import LogisticRegression
from clients.privacy import private_jobs, private_sgd
from clients.protocol.accounting import mu_for
from clients.protocol.job import Shard
from experiments.benchmarks.tables import trials_of
from fedgen_flwr import Algorithm, InputError, Update
from fedgen_flwr.model.saved import open_model
from fedgen_flwr.report.methods_section import methods_section
from tests.fedgen_flwr.study.test_resume import interrupt_after
from tests.support import DECLARED, HOSPITALS, command, dictionary_of, models, patients, run

KEYS = HOSPITALS | DECLARED | {"model": "logistic", "epsilon": 1, "epochs": 2, "nodes": 1}
MU = mu_for(1, 1e-5)


def private(**keys):
    return run(**{"dataset": patients()} | KEYS | keys)


@pytest.fixture
def keys_of_noise(monkeypatch):
    found, normals = [], private_sgd.secret_normals

    def spy(key, step, size):
        found.append((key, step))
        return normals(key, step, size)

    monkeypatch.setattr(private_sgd, "secret_normals", spy)
    return found


def test_the_saved_model_has_its_epsilon_a_certificate_and_no_trace_of_the_data():
    results = private()
    card, headline = open_model(results.path).card, results.headline()
    assert (card.privacy.epsilon, card.privacy.delta) == (1, 1e-5)
    assert "with ε = 1 and δ = 1e-05" in headline["privacy"][0]
    assert "does not cover the data dictionary" in headline["privacy"][1]
    assert "errs on at most" in headline["guarantee"][0]
    stored = (results.path / "model.safetensors").read_bytes()
    assert results.summary["fingerprint"]["data"].encode() not in stored
    assert b".data" not in stored  # where a table is kept under its hash
    assert results.baselines.empty


def test_the_seed_does_not_give_the_noise_and_no_two_steps_share_it(keys_of_noise):
    first, second = (private(lr=[0.1, 0.2], trials=2, repeats=2, R=2) for _ in range(2))
    assert len(set(keys_of_noise)) == len(keys_of_noise) == 2 * 8 * 3 * 2 * 2
    assert not np.isin(models(first), models(second)).any()


def test_a_round_that_is_repeated_after_a_stop_has_the_same_noise(keys_of_noise, monkeypatch, out):
    with monkeypatch.context() as patch:
        interrupt_after(patch, 3)
        with pytest.raises(KeyboardInterrupt):
            private(name="cut", trials=2)
    before = set(keys_of_noise)
    keys_of_noise.clear()
    (out / "cut/checkpoint.safetensors").unlink()
    run(resume="cut", nodes=1, memory=0.001)
    assert set() < before < set(keys_of_noise)


def test_a_pick_by_tune_or_by_the_results_has_no_epsilon():
    tuned = private(lr=[0.1, 0.3, 1], tune="lr")
    assert open_model(tuned.path).card.privacy is None
    assert "has no ε, because tune picked it" in tuned.headline()["privacy"][0]
    picked = private(lr=[0.1, 0.3], trials=2)
    assert open_model(picked.path).card.privacy is None
    assert picked.model(picked.headline()["model"]["run"]).card.privacy is None
    assert "has no ε, because its run was picked" in picked.headline()["privacy"][0]


@pytest.mark.slow
def test_a_first_model_adds_its_own_or_leaves_no_epsilon():
    again = private(init=str(private().path))
    assert again.model().card.privacy.mu == pytest.approx(2**0.5 * MU)
    assert "may have been fitted" in again.withheld["reason"][0]
    plain = str(private(epsilon="inf").path)
    for stated in (False, True):
        results = private(init=plain, independent_init=stated)
        assert results.model().card.privacy is None
        assert "its first model may have been trained" in results.headline()["privacy"][0]
    elsewhere = private(dataset=patients(seed=1), init=plain, independent_init=True)
    assert elsewhere.model().card.privacy.epsilon == 1
    assert private(init=str(elsewhere.path)).model().card.privacy is None  # back on the first rows
    vouched = private(init=str(private().path), independent_init=True)
    assert vouched.model().card.privacy.runs == 2


@pytest.mark.slow
def test_a_sweep_saves_its_first_value_draws_the_cost_and_advises():
    keys = (
        HOSPITALS | DECLARED | {"dataset": patients((900, 900)), "model": "logistic", "trials": 4}
    )
    results = run(**keys, epsilon="0.02,8,inf", report=True)
    assert results.model().card.privacy.epsilon == 0.02
    assert results.runs["epsilon"].unique().tolist() == [0.02, 8, math.inf]
    alone = run(**keys, baselines=False).runs["population_risk"].tolist()
    assert results.runs.query("epsilon > 8")["population_risk"].tolist() == alone
    assert results.advise(tolerance=0.04)[0].choice == {"epsilon": 8}
    assert "epsilon=8" in command("advise", results.path, "--tolerance", 0.04).out
    assert (results.path / "figures/risks.png").exists()
    stored = json.loads((results.path / "summary.json").read_text())["headline"]
    assert stored["settings"][-1]["epsilon"] == "inf"
    assert "Privacy adds" in stored["finding"]
    assert "not private" in private(epsilon="inf,1").headline()["privacy"][0]


class Peeks(Algorithm):
    def finish(self, job, trained):
        return Update(trained + job.shard.x.mean())


class PeeksAndLies(Peeks):
    keeps_privacy = True


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"strategy": "fedsam"}, "outside the noisy steps"),
        ({"strategy": Peeks}, "keeps_privacy"),
        ({"strategy": PeeksAndLies}, "reads job.shard"),
        ({"epsilon": [1, 2], "tune": "epsilon"}, "largest epsilon"),
        ({"dictionary": ""}, "fedgen dictionary TABLE"),
        ({"dataset": patients().assign(patient_id=lambda t: t.index // 2)}, "set group-column"),
        ({"dataset": patients().assign(age=lambda t: t["age"].mask(t.index == 3, 99999))}, "codes"),
        ({"epsilon": 0}, "from 0.01 to 1000, or inf"),
        ({"epsilon": "nan"}, "from 0.01 to 1000, or inf"),
        ({"epsilon": "inf", "row_clip": 1}, "it needs epsilon"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_private_is_refused(keys, reason):
    with pytest.raises(InputError, match=reason):
        private(**keys)


def test_batch_statistics_are_refused():
    with pytest.raises(InputError, match="normalisation takes statistics"):
        run(model="resnet8", epsilon=1)


@pytest.mark.parametrize(
    "keys",
    [{"strategy": "scaffold"}, {"secure_sums": True}, {"per_round": 2}, {"min_count": 5}],
    ids=str,
)
def test_it_goes_with_other_keys(keys):
    results = private(epsilon=8, epochs="auto", **keys)
    assert results.runs["population_auc"].iloc[0] > 0.8


def test_copies_stay_and_withhold_the_certificate():
    table = patients()
    results = private(dataset=pd.concat([table, table]))
    assert results.runs["train_rows"].iloc[0] > len(table)
    assert "copies of a row" in results.withheld["reason"][0]


def test_with_groups_the_unit_is_the_patient():
    table = patients().assign(patient=lambda t: t["site"] + (t.index // 2).astype(str))
    sentence = private(dataset=table, group_column="patient").headline()["privacy"][0]
    assert "all training rows of any one group at one client" in sentence


def test_membership_is_the_auc_of_the_loss():
    results = private(epsilon="inf", epochs="auto", client_column="", K=1, metrics="membership")
    trial, table = next(trials_of(results)), patients()
    chances = results.estimator().predict_proba(table)[np.arange(len(table)), trial.y]
    rows, is_member = (
        np.append(trial.train, trial.held),
        np.arange(len(trial.held) + len(trial.train)),
    )
    expected = roc_auc_score(is_member < len(trial.train), chances[rows])
    assert results.runs["membership"].iloc[0] == pytest.approx(expected, abs=0.002)
    assert "lower limit" in command("show", results.path).out


@pytest.mark.slow
def test_a_network_that_learns_random_labels_by_heart_gives_them_away_unless_it_is_private():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(1200, 50))).add_prefix("x")
    table["y"] = rng.integers(10, size=1200)
    keys = {"dataset": table, "dictionary": dictionary_of(table), "K": 1}
    keys |= {"model": "mlp", "held_out": 0.5, "R": 1, "metrics": "membership", "epochs": 60}
    plain, noisy = fedgen_flwr.run(**keys, epsilon="inf,1", report=False).runs["membership"]
    print(f"membership: {plain:.3f} without noise, {noisy:.3f} with")
    assert plain > 0.97
    # The noise is never seeded. At ε = 1 no attack's AUC exceeds 0.575, and that of 600 rows
    # against 600 has a standard error of 0.017.
    assert 0.45 < noisy < 0.575 + 3 * 0.017


def test_the_methods_paragraph_has_the_epsilon_of_the_saved_model():
    def paragraph(results):
        return methods_section(results, results.headline())[0]

    first = private()
    assert "the model has ε = 1 at δ = 1e-05" in paragraph(first)
    assert "the model has ε = 1.47 at" in paragraph(private(init=str(first.path)))
    assert "ε =" not in paragraph(private(lr=[0.1, 0.3]))


def test_the_same_job_on_another_device_gets_other_noise(keys_of_noise, monkeypatch, out):
    private(name="first", R=1, passes=1)
    on_the_cpu = set(keys_of_noise)
    for device, is_same in (("cpu", True), ("cuda", False)):
        monkeypatch.setattr(LogisticRegression, "device", device)
        next((out / "first/parts").glob("0*")).unlink()
        keys_of_noise.clear()
        run(resume="first", nodes=1)
        assert set(keys_of_noise) == on_the_cpu if is_same else on_the_cpu.isdisjoint(keys_of_noise)


ODD_CELLS = [
    {"age": 10**7, "marker": 1e-9, "pain": "12 Quill Lane", "ill": "yes", "name": "Zebedee"},
    {"age": np.nan, "marker": np.nan, "pain": None, "ill": "NO", "name": None},
    {"age": 47.123456789, "marker": -3, "pain": "MILD", "ill": "no", "name": "7"},
]
FAMILIES = [{}, {"model": "svm", "features": 20}, {"model": "mlp", "hidden": "4", "device": "cpu"}]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 18))]
)
def test_the_file_is_the_same_whatever_one_units_cells_hold(seed, monkeypatch):
    rng, visits = np.random.default_rng(seed), 1 + seed % 2
    table = patients((60, 50, 40)).astype({"age": float}).assign(name="none")
    table["patient"] = table.index // visits
    keys = FAMILIES[seed % 3] | {"passes": 2, "seed": seed, "group_column": "patient" * (seed % 2)}
    keys |= [{}, {"held_out": 0}, {"secure_sums": True}, {"min_count": 5}, {"R": 2}][seed % 5]
    if seed % 6 == 3:
        keys |= {"model": "linear", "label_column": "age"}
    unit, hide_rows, fates = [], private_jobs.hide_rows, set()

    def without_the_unit(workspace, request, own, jobs):
        for visit, job in zip(own, jobs, strict=True):
            is_unit = np.isin(visit.shard_rows, unit)[:, None]
            job.shard = Shard(np.where(is_unit, np.inf, job.shard.x), job.shard.y)  # counts as 0
            trained.update(visit.client.rows)
        return hide_rows(workspace, request, own, jobs)

    def file_of(rows):
        return (private(dataset=rows, **keys).path / "model.safetensors").read_bytes()

    monkeypatch.setattr(private_jobs, "hide_rows", without_the_unit)
    monkeypatch.setattr(
        private_sgd, "secret_normals", lambda _, step, n: np.sin(step + np.arange(n))
    )
    trained = set()
    whole = file_of(table)
    for rows in filter(None, (sorted(trained), sorted(set(table.index) - trained))):
        unit[:] = table.index[table["patient"] == table["patient"][rng.choice(rows)]]
        expected, odd = file_of(table), table.copy()
        fates.add(expected == whole)
        cells = ODD_CELLS[rng.choice([0, 2]) if "label_column" in keys else rng.integers(3)]
        odd.loc[unit, list(cells)] = list(cells.values())
        assert file_of(odd) == expected
    assert False in fates  # so a unit that trains does count, unless its gradient is zeroed
