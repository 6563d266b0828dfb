"""Patients with several rows: what stays together, what is counted, and what is certified."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score

from clients import round
from clients.visits import cut_shards
from fedgen_flwr import Algorithm, InputError, Shard, bounds
from tests.fedgen_flwr.certificates.test_certificates import allowed
from tests.support import command, run

KEYS = {"label_column": "ill", "group_column": "Patient ID", "model": "logistic", "nodes": 1}
AT_SITES = KEYS | {"client_column": "site", "baselines": False}


def visits(patients, seed=0, first=0):
    """Half of the patients come once and are hard to judge. The others come often, and are easy."""
    rng = np.random.default_rng(seed)
    often, x = rng.random(patients) < 0.5, rng.normal(size=patients)
    table = pd.DataFrame(
        {
            "Patient ID": [f"p{first + number}" for number in range(patients)],
            "site": rng.choice(["north", "north", "south"], patients),
            "x": x,
            "ill": np.where(
                (x > 0) ^ (rng.random(patients) < np.where(often, 0.1, 0.4)), "yes", "no"
            ),
        }
    )
    table = table.loc[table.index.repeat(np.where(often, rng.integers(5, 15, patients), 1))]
    table["z"] = rng.normal(size=len(table))
    table["x"] += rng.normal(0, 0.1, len(table))
    return table.sample(frac=1, random_state=seed).reset_index(drop=True)


def by_patient(table, estimator):
    return (table["ill"] != estimator.predict(table)).groupby(table["Patient ID"]).mean()


@pytest.fixture
def shards(monkeypatch):
    """The table's rows in each shard that is cut."""
    found = []

    def watched(*arguments):
        cut = cut_shards(*arguments)
        found.extend(visit.shard_rows for visit in cut)
        return cut

    monkeypatch.setattr(round, "cut_shards", watched)
    return found


@pytest.mark.parametrize(
    "keys",
    [
        {"client_column": "site"},
        {"K": 3},
        {"K": 3, "partition": "dirichlet-split", "alpha": 5},
        {"K": 3, "n": 30, "unseen": 2, "personalise": "finetune"},
        {"K": 3, "held_out": "checkpoint"},
    ],
    ids=str,
)
def test_a_patients_rows_are_all_in_one_shard_of_one_client_or_in_none(shards, keys):
    table = visits(300)
    results = run(dataset=table, **KEYS | keys, solver="sgd", R=4, baselines=False)
    names = table["Patient ID"].to_numpy()
    counts = pd.concat(pd.Series(names[rows]).value_counts() for rows in shards)
    assert counts.index.is_unique
    assert (counts == table["Patient ID"].value_counts()[counts.index]).all()
    assert len(counts) == sum(results.model().card.trained_on[0].rows)


def test_risks_and_metrics_are_means_over_patients(shards):
    table = visits(400)
    results = run(dataset=table, **KEYS, K=1, R=5)
    trained, row = table.iloc[shards[0]], results.runs.iloc[0]
    assert row["train_rows"] == trained["Patient ID"].nunique()
    assert row["empirical_risk"] == pytest.approx(by_patient(trained, results.estimator()).mean())
    shares = 1 / trained.groupby("Patient ID")["x"].transform("size")
    scores = results.estimator().decision_function(trained)
    auc = roc_auc_score(trained["ill"], scores, sample_weight=shares)
    assert row["empirical_auc"] == pytest.approx(auc, abs=1e-3)


def test_the_certificate_is_kl_on_groups_and_says_so():
    results = run(dataset=visits(400), **KEYS | {"model": "svm"}, K=2, features=0)
    row, (bound,) = results.runs.iloc[0], results.certificates.to_dict("records")
    expected = bounds.kl_inverse(row["population_risk"], np.log(20) / row["held_out_rows"])
    assert (bound["name"], bound["value"]) == ("holdout", pytest.approx(expected.value))
    assert "independent training rows" in results.withheld["reason"][0]
    assert (
        "of new groups from these clients, when every group" in results.headline()["guarantee"][0]
    )
    assert "288 groups" in results.headline()["description"]
    assert b"p17" not in (results.path / "model.safetensors").read_bytes().partition(b"}}")[0]


@pytest.mark.slow
def test_the_certificate_covers_new_patients_and_would_not_if_rows_were_counted():
    trials, fresh = 300, visits(20_000, seed=1)
    keys = AT_SITES | {"dataset": visits(20_000), "n": 60, "held_out": "plan", "trials": trials}
    for group, covers in (("Patient ID", True), ("", False)):
        rows = (
            {"independent_rows": True, "drop_columns": "Patient ID", "n": 300} if not group else {}
        )
        results = run(**keys | {"group_column": group, "metrics": "", "R": 4} | rows)
        scaling, models = results.model().card.task.scaling, map(results.model, range(trials))
        x = (fresh[["x", "z"]].to_numpy() - scaling.mean) / scaling.deviation
        shares = 1 / fresh.groupby("Patient ID")["x"].transform("size")
        wrong = (
            (x @ m.parameters[:2] + m.parameters[2] > 0) != (fresh["ill"] == "yes") for m in models
        )
        truth = [np.average(one, weights=shares) for one in wrong]
        misses = (results.certificates["value"] < truth).mean()
        assert (misses <= allowed(trials)) == covers


def test_a_name_at_two_sites_is_reported_and_is_a_condition_of_the_sentence():
    table = visits(300)
    table.loc[table.index[table["Patient ID"].duplicated()][0], "site"] = "west"
    table = pd.concat([table, visits(100, 1, first=300).assign(site="west")])
    results = run(dataset=table, **AT_SITES)
    assert any("1 values of 'patient_id' occur at more" in w for w in results.summary["warnings"])
    assert "if no group is at two clients." in results.headline()["guarantee"][0]


def test_evaluate_leaves_out_patients_who_trained_and_counts_the_others_once(tmp_path, shards):
    (table := visits(300)).to_csv(tmp_path / "study.csv", index=False)
    results = run(dataset=tmp_path / "study.csv", **AT_SITES)
    known = table.iloc[shards[0][:25]].assign(z=9.0, x=0.5)  # later visits, which match no row
    new = visits(80, seed=2, first=300)
    for columns in (list(table), ["Patient ID", "x", "z", "ill"]):
        pd.concat([known, new])[columns].to_csv(tmp_path / "new.csv", index=False)
        found = command("evaluate", results.path, tmp_path / "new.csv", "--json").json
        assert (found["groups"], found["rows"], found["exact"]) == (80, len(new), False)
        assert found["risk"] == pytest.approx(by_patient(new, results.estimator()).mean())
        assert found["high"] == pytest.approx(
            bounds.kl_inverse(found["risk"], np.log(40) / 80).value
        )
        assert "trained on the groups of 25 of these" in found["notes"][-1]
    assert "error on 80 groups with" in command("evaluate", results.path, tmp_path / "new.csv").out
    new.drop(columns="Patient ID").to_csv(tmp_path / "new.csv", index=False)
    assert "no column 'Patient ID'" in command("evaluate", results.path, tmp_path / "new.csv").err


def test_families_among_the_patients_still_withhold_the_guarantee():
    table = visits(300)
    table["family_id"] = table["Patient ID"].str[1:].astype(int) // 3
    assert "family_id" in run(dataset=table, **KEYS, K=2).withheld["reason"][0]


@pytest.mark.parametrize("dataset", ["digits", "synthetic-regression"])
def test_only_tables_have_groups(dataset):
    with pytest.raises(InputError, match="group-column is for tables"):
        run(dataset=dataset, model="mlp", group_column="writer")


def frequent_when_ill(patients=1500):
    """Three patients in ten are ill, and those come eight times."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=patients)
    table = pd.DataFrame({"Patient ID": [f"p{at}" for at in range(patients)], "x": x})
    table["ill"] = (rng.random(patients) < 1 / (1 + np.exp(1 - x))).astype(int)
    table = table.loc[table.index.repeat(1 + 7 * table["ill"])]
    return table.assign(x=table["x"] + rng.normal(0, 0.1, len(table))).reset_index(drop=True)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"solver": "sgd", "schedule": "epochs", "R": 10},
        {"model": "trees", "R": 10},
        {"model": "linear"},
    ],
)
def test_many_visits_of_the_ill_do_not_raise_everyones_predicted_risk(keys):
    table = frequent_when_ill()
    estimator = run(dataset=table, K=3, baselines=False, **KEYS | keys).estimator()
    patients = table.drop_duplicates("Patient ID")

    if keys.get("model") == "linear":
        expected = estimator.predict(patients).mean()
    else:
        expected = estimator.predict_proba(patients)[:, 1].mean()
    assert expected == pytest.approx(patients["ill"].mean(), abs=0.04)  # by rows it is 0.7


@pytest.mark.parametrize("model", ["logistic", "linear"])
def test_the_pooled_baseline_counts_each_patient_once_too(model):
    table = frequent_when_ill().assign(site=lambda rows: rows["Patient ID"].str[-1] < "5")
    results = run(dataset=table, client_column="site", **KEYS | {"model": model})

    pooled = results.baselines.query("baseline == 'pooled'").sort_values("client")
    federated = results.clients.sort_values("client")
    assert list(pooled["risk"]) == pytest.approx(list(federated["risk"]), abs=1e-4)


def test_a_clients_own_model_counts_each_patient_once_too():
    keys = {"solver": "sgd", "schedule": "epochs", "R": 5, "personalise": "finetune"}
    row = run(dataset=frequent_when_ill(), K=2, baselines=False, **KEYS | keys).runs.iloc[0]
    assert row["population_personal_risk"] == pytest.approx(row["population_risk"], abs=0.05)


def test_balanced_classes_are_balanced_by_patients():
    table = frequent_when_ill(4000)
    results = run(dataset=table, K=2, baselines=False, class_weight="balanced", **KEYS)

    healthy, ill = results.model().card.task.class_weights
    share = table.drop_duplicates("Patient ID")["ill"].mean()
    assert healthy / (healthy + ill) == pytest.approx(share, abs=0.06)  # by rows it is 0.77


@pytest.mark.parametrize("visits_at_first_site", [1, 10])
def test_a_patient_gets_as_many_steps_at_any_site(visits_at_first_site):
    table = frequent_when_ill().drop_duplicates("Patient ID")
    table["site"] = np.where(np.arange(len(table)) < 500, "a", "b")
    repeats = np.where(table["site"] == "a", visits_at_first_site, 4)
    keys = AT_SITES | {"solver": "sgd", "R": 1, "epochs": 1, "batch_size": 1}
    results = run(dataset=table.loc[table.index.repeat(repeats)], **keys)

    steps_each = results.runs["local_steps"].item() / results.clients["train_rows"].iloc[0]
    assert steps_each == pytest.approx(repeats.mean(), rel=0.05)


def test_a_hooks_loss_counts_each_patient_once():
    class Looking(Algorithm):
        def prepare(self, job):
            model = np.ones_like(job.start)
            log_odds = special.log_softmax(job.predict(model), axis=1)
            by_row = -log_odds[np.arange(len(log_odds)), job.shard.y]
            patients = np.repeat(np.arange(len(job.groups)), job.groups)
            assert job.loss(model) == pytest.approx(
                pd.Series(by_row).groupby(patients).mean().mean(), rel=1e-5
            )

    keys = KEYS | {"solver": "sgd", "R": 1, "strategy": Looking()}
    assert run(dataset=frequent_when_ill(200), K=2, baselines=False, **keys).status == "finished"


def test_a_hook_cannot_swap_grouped_rows_for_fewer():
    class Halving(Algorithm):
        def prepare(self, job):
            job.shard = Shard(job.shard.x[::2], job.shard.y[::2])

    keys = KEYS | {"solver": "sgd", "R": 1, "strategy": Halving()}
    with pytest.raises(InputError, match=r"job\.steps"):
        run(dataset=frequent_when_ill(200), K=2, baselines=False, **keys)
