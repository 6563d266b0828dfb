"""A user's statistic that reads the inputs, from the results to a site's refusals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import fedgen_flwr
from examples.error_by_age import ErrorByAge
from fedgen_flwr import InputError, Reveals, Statistic
from fedgen_flwr.report import site_log
from tests.support import DECLARED, HOSPITALS, ROOT, command, patients, run
from tests.wards import DEFAULT, totals_heard

pytestmark = pytest.mark.slow

EXAMPLE = "examples.error_by_age:ErrorByAge"
ADMITTED = DEFAULT | {"plug_ins": [EXAMPLE]}
KEYS = {"model": "logistic", "metrics": EXAMPLE}
TABLE = patients((400, 300, 300))


def test_the_example_is_short():
    assert len((ROOT / "examples/error_by_age.py").read_text().splitlines()) <= 40


def test_it_equals_pandas_and_is_reported_with_an_interval():
    results = run(dataset=TABLE, **HOSPITALS, **KEYS, held_out=0)
    wrong = results.estimator().predict(TABLE.drop(columns=["site", "ill"])) != TABLE["ill"]
    expected = wrong.groupby(pd.cut(TABLE["age"], [0, 50, 60, 70, 200], right=False)).mean()
    found = results.runs.filter(regex="^empirical_error_.*(?<!_se)$").iloc[0]
    np.testing.assert_allclose(found, expected)

    means = run(dataset=TABLE, **HOSPITALS, **KEYS).means().iloc[0]
    low, mean, high = (means[f"population_error_in_50s{end}"] for end in ("_low", "", "_high"))
    assert 0 <= low < mean < high <= 1


def test_sites_send_it_masked_once_and_log_it(sites):
    results = sites.hold(TABLE, ADMITTED).study(**KEYS)
    simulated = run(dataset=TABLE, **HOSPITALS, **KEYS, secure_sums=True, min_count=5)
    columns = results.runs.filter(like="_error_").columns
    assert len(columns) == 16
    np.testing.assert_allclose(results.runs[columns], simulated.runs[columns])
    sums = [total[0].get("population/errorbyage", {}) for _, total in totals_heard(sites.heard)]
    assert sum("errors" in own for own in sums) == 1
    account = site_log.account(sites.log())
    assert any("errorbyage" in line for line in account["masked"])
    assert not any("errorbyage" in line for line in account["numbers"])


def test_a_resumed_study_has_the_same_figures(sites, monkeypatch):
    whole, sums = sites.hold(TABLE, ADMITTED).study(**KEYS), ErrorByAge.sums

    def failing_at_a_site(self, rows):
        if rows.measured_by:
            raise OSError
        return sums(self, rows)

    with monkeypatch.context() as patch:
        patch.setattr(ErrorByAge, "sums", failing_at_a_site)
        with pytest.raises(fedgen_flwr.RunError):
            sites.study(**KEYS)
    resumed = sites.study(**KEYS, resume=str(fedgen_flwr.load().path))
    pd.testing.assert_frame_equal(resumed.means(), whole.means())


@pytest.mark.parametrize(
    ("policy", "keys", "named"),
    [
        (DEFAULT, {}, "plug-ins"),
        (ADMITTED | {"epsilon": 2}, DECLARED | {"epsilon": 1}, "privacy budget"),
        (ADMITTED | {"secure_sums": []}, {}, "secure-sums"),
    ],
)
def test_a_site_refuses_it_before_anything_leaves(sites, policy, keys, named):
    with pytest.raises(InputError, match=f"Site north: .*{named}"):
        sites.hold(TABLE, policy).study(**KEYS | keys)
    assert sites.heard.pairs() == []


def test_an_unseen_site_has_no_masks_and_withholds_it(sites):
    sites.hold(patients((200, 200, 200, 200)), ADMITTED, east={"role": "unseen"})
    runs = sites.study(**KEYS, sites="north,south,west,east").runs
    assert {"unseen_risk", "population_error_in_50s"} <= set(runs)
    assert runs.filter(like="unseen_error").empty


class Silent(ErrorByAge):
    def sums(self, rows):
        return {"rows": rows.inputs}


@dataclass
class Negotiable(Statistic):
    reveals: Reveals = Reveals.INPUTS


class Understated(ErrorByAge):
    reveals = Reveals.HITS


class Misspelt(Statistic):
    reveals = Reveals.INPUTS

    def sums(self, rows):
        return {"total": rows.column("agee").sum()}


class Mean(ErrorByAge):
    reveals = Reveals.INPUTS

    def sums(self, rows):
        return {"age": rows.column("age").mean()}


class Marker(Statistic):
    reveals = Reveals.INPUTS

    def sums(self, rows):
        return {"marker": rows.column("marker").sum()}


class WithGaps(Marker):
    def result(self, means, units):
        return means


class Vector(ErrorByAge):
    def result(self, means, units):
        return means


class Usurper(ErrorByAge):
    def result(self, means, units):
        return {"risk": 0.0}


@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        (Silent, "does not declare what its sums reveal"),
        (Negotiable, "does not declare what its sums reveal"),
        (Understated, "Reveals.INPUTS"),
        (Misspelt, "'agee'. The inputs are age, marker, pain"),
        (Usurper, "'risk' is taken"),
        (Mean, "'age' of two parts of the rows does not add up"),
        (Marker, "no method `result`"),
        (WithGaps, "'marker' of the statistic WithGaps is NaN"),
        (Vector, "single numbers"),
    ],
)
def test_a_faulty_statistic_is_refused_before_any_training(statistic, message, out):
    with pytest.raises(InputError, match=message):
        run(dataset=TABLE, **HOSPITALS, model="logistic", metrics=statistic)
    assert not list(out.glob("study*"))


def test_a_site_refuses_a_statistic_without_a_trait_whatever_the_server_checked(sites, monkeypatch):
    monkeypatch.setattr("fedgen_flwr.config.named_metrics.statistic_of", lambda _: None)
    monkeypatch.setattr(ErrorByAge, "reveals", None)
    with pytest.raises(InputError, match=r"Site north: .*does not declare"):
        sites.hold(TABLE, ADMITTED).study(**KEYS)


class HighRisk(Statistic):
    reveals = Reveals.ERRORS

    def sums(self, rows):
        return {"errors": rows.risk.sum()}

    def result(self, means, units):
        return {"high_risk_count": 1000 * means["errors"], "generalization_error_guess": 7.0}


def test_a_figure_is_not_taken_for_a_risk_because_of_its_name():
    results = run(dataset=TABLE, **HOSPITALS, model="logistic", metrics=HighRisk, trials=3)
    means = results.means().iloc[0]
    assert means["population_high_risk_count"] == pytest.approx(1000 * means["population_risk"])
    assert means["population_high_risk_count_low"] < means["population_high_risk_count"]
    assert means["population_high_risk_count_high"] > means["population_high_risk_count"]
    (line,) = (line for line in command("show").out.splitlines() if "high risk count" in line)
    assert "%" not in line


class AsWritten(Statistic):
    reveals = Reveals.INPUTS

    def sums(self, rows):
        exact = np.isin(rows.column("Marker"), [4.1, 5.37, 6.05])
        return {"severe": rows.has("Pain", "Sévère").sum(), "exact": exact.sum()}

    def result(self, means, units):
        return means


def test_it_reads_categories_and_numbers_as_the_file_has_them():
    table = TABLE.assign(pain=TABLE["pain"].str.title())
    row = run(dataset=table, **HOSPITALS, model="logistic", metrics=AsWritten, held_out=0).runs
    expected = table["pain"].eq("Sévère").mean(), table["marker"].isin([4.1, 5.37, 6.05]).mean()
    assert min(expected) > 0
    np.testing.assert_allclose(row[["empirical_severe", "empirical_exact"]].iloc[0], expected)


def test_its_figures_outlive_a_lost_summary():
    results = run(dataset=TABLE, **HOSPITALS, **KEYS)
    expected = results.means()
    (results.path / "summary.json").unlink()
    pd.testing.assert_frame_equal(
        fedgen_flwr.resume(results.path, progress=False).means(), expected
    )


class Margins(fedgen_flwr.Metric):
    def sums(self, outputs, labels):
        return {"ill": np.sum(labels)}

    def figure(self, sums):
        return float(sums["ill"])


def test_a_metric_may_be_called_what_a_built_in_statistic_measures():
    keys = {"dataset": TABLE, **HOSPITALS, "R": 2, "features": 20}
    plain, measured = run(**keys, metrics=""), run(**keys, metrics=Margins)
    assert 0 < measured.runs["population_margins"].iloc[0] < 1
    assert "linear" in " ".join(plain.certificates["name"])
    pd.testing.assert_frame_equal(measured.certificates, plain.certificates)
