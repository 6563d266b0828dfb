"""Extending a study, comparing studies, and planning one."""

import pandas as pd
import pytest
from scipy import stats

import fedgen_flwr
from fedgen_flwr import InputError
from strategies.stack import Stack
from tests.fedgen_flwr.study.test_resume import assert_same, interrupt_after, resume
from tests.support import HOSPITALS, command, models, patients, run, small


def assert_same_but_for_numbers(grown, whole):
    assert (models(grown) == models(whole)).all()
    for name in ("runs", "clients", "certificates", "baselines"):
        left, right = (
            getattr(r, name).drop(columns="run", errors="ignore") for r in (grown, whole)
        )
        # Rounding differs with a stack's size, and can move a row's margin into the next bin.
        atol = 1e-4 if name == "certificates" else 1e-6
        pd.testing.assert_frame_equal(left, right, check_like=True, check_dtype=False, atol=atol)
    assert grown.summary["headline"]["finding"] == whole.summary["headline"]["finding"]
    assert grown.config == whole.config


@pytest.mark.slow
def test_an_extended_study_equals_the_whole_one_and_its_runs_keep_their_numbers(monkeypatch):
    first = small(R=[2, 4], trials=2)
    before = first.runs.set_index("run")["population_risk"]
    resume(trials=3)
    with monkeypatch.context() as patch:
        interrupt_after(patch, 1)  # enough for R=1 alone
        resume(R=[1, 2, 4])
    resume(strategy="fedprox,fedavg", mu="0.1,0.2", trials=4)
    grown = resume(trials=5)
    pd.testing.assert_series_equal(
        grown.runs.set_index("run")["population_risk"][before.index], before
    )
    whole = small(R=[1, 2, 4], strategy="fedprox,fedavg", mu="0.1,0.2", trials=5)
    assert_same_but_for_numbers(grown, whole)


def test_auto_resolves_for_the_new_settings_as_it_would_have():
    keys = HOSPITALS | {"dataset": patients(), "features": 0, "R": 2, "trials": 2}
    run(**keys, model="svm")
    grown = resume(model="svm,logistic")
    assert_same_but_for_numbers(grown, run(**keys, model="svm,logistic"))


def test_a_tuned_study_takes_one_more_method():
    keys = {"model": "logistic", "K": 4, "R": 12, "lr": [1e-4, 0.01, 0.1], "tune": "lr"}
    run(**keys, trials=2)
    grown = resume(strategy="fedavg,scaffold")
    assert_same_but_for_numbers(grown, run(**keys, trials=2, strategy="fedavg,scaffold"))


@pytest.mark.parametrize("own_data", [False, True])
def test_a_tuned_grid_is_widened_without_training_its_candidates_again(own_data, monkeypatch):
    keys = {"features": 0, "R": 2, "trials": 2, "tune": "lr", "update_noise": 0.01}
    keys |= HOSPITALS | {"dataset": patients()} if own_data else {"K": 4, "unseen": 2}
    grid = [1e-6, 0.03, 3e-4, 50]
    before = run(**keys, lr=grid[:2]).candidates
    stacks, begin = [], Stack.begin
    monkeypatch.setattr(
        Stack, "begin", lambda self, *rest: stacks.append(self) or begin(self, *rest)
    )
    grown = resume(lr=grid)
    assert {plan.run.training.lr for stack in stacks for plan in stack.plans} == {3e-4, 50}
    assert set(grown.runs["run"]) & set(before["run"])  # whose stored bounds had to widen
    at_once = run(**keys, lr=grid)
    assert_same_but_for_numbers(grown, at_once)
    assert grown.model().card.picked_from == at_once.model().card.picked_from == 4
    assert len(resume(grown.path, trials=3).runs) == 3


def test_an_interrupted_extension_goes_on(monkeypatch):
    small(name="straight")
    straight = resume("straight", R=[3, 6])
    small()
    with monkeypatch.context() as patch:
        interrupt_after(patch, 2)
        with pytest.raises(KeyboardInterrupt):
            resume(R=[3, 6])
    assert_same(resume(), straight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"K": [4, 12]}, "stored runs' unseen from 2 to 6"),
        ({"R": [1, 2]}, "name the stored values too: R=3,1,2"),
        ({"delta": 0.1}, "a study has only one"),
    ],
)
def test_an_extension_that_would_change_stored_runs_is_refused(change, message):
    first = small(unseen=0.33)
    with pytest.raises(InputError, match=message):
        resume(**change)
    assert fedgen_flwr.load().config == first.config
    assert resume(trials=2).status == "finished"


def test_studies_on_the_same_rows_are_paired_and_others_are_not():
    first, same, other = small(trials=4), small(trials=4, lr=0.01), small(trials=5, seed=1)
    table = fedgen_flwr.compare(first, same.path, other.path.name)
    assert list(table["paired"][1:]) == [True, False]
    a, b, c = (results.runs["population_risk"] for results in (first, same, other))
    ends = table[["population_risk_difference_low", "population_risk_difference_high"]].to_numpy()
    assert ends[1] == pytest.approx(stats.ttest_rel(b, a).confidence_interval())
    assert ends[2] == pytest.approx(stats.ttest_ind(c, a, equal_var=False).confidence_interval())
    assert "Welch" in command("compare", first.path, other.path).out
    assert "not paired" not in command("compare", first.path, same.path).out
    assert command("compare", first.path).code == 2


@pytest.mark.slow
def test_a_dry_run_foretells_the_study_and_writes_nothing(out):
    words = ["K=4", "R=2,5", "features=0", "strategy=fedavg,scaffold", "trials=2", "report=false"]
    forecast = command("run", *words, "--dry-run", "--json").json
    assert "8 runs" in command("run", *words, "--dry-run").out
    assert not list(out.glob("*"))
    command("run", *words)
    results = fedgen_flwr.load()
    assert forecast["runs"] == len(results.runs)
    assert [s["megabytes"] for s in forecast["settings"]] == list(results.means()["megabytes"])
    assert 0 <= results.summary["exchanges"] - forecast["exchanges"] <= 3  # those that plan it
    assert command("run", "R=500", "--dry-run").code == 2


@pytest.mark.slow
def test_a_dry_run_counts_masks_and_does_not_guess_the_traffic_of_trees(out):
    words = ["K=3", "R=2", "features=0", "secure-sums=true", "report=false"]
    (masked,) = command("run", *words, "--dry-run", "--json").json["settings"]
    command("run", *words)
    assert masked["megabytes"] == fedgen_flwr.load().means()["megabytes"].item()

    patients().to_csv(table := out / "patients.csv", index=False)
    words = [f"dataset={table}", "label-column=ill", "model=trees"]
    assert command("run", *words, "--dry-run", "--json").json["settings"][0]["megabytes"] is None
