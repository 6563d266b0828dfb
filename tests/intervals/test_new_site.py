"""How often the range for one new site covers its true figures, through the real pipeline.

`make test-coverage` prints the table of docs/new-sites.md. By default a few studies run.
"""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedgen_flwr.statistics.left_out import LONGEST_STEP
from tests.intervals.test_coverage import COUNT
from tests.intervals.worlds import FRESH_ROWS, World, outputs_of, true_figures
from tests.support import run

LEAST, NEW_SITES = 0.93, 10
METHODS = {
    "refit": {"unseen": "each", "held_out": 0},
    "one step": {},
    "one step, default policy": {"min_count": 5, "secure_sums": True},
}
CASES = [(K, method) for K in (4, 6, 10, 20) for method in METHODS if K < 20 or "," not in method]
IS_LONG = COUNT >= 300


def differing_sites(rng, count):
    """Return each site's level, and the factor of its signal, which moves its AUC."""
    return np.column_stack([rng.normal(-0.5, 0.6, count), rng.lognormal(0, 0.3, count)])


def covered(rng, K, method):
    """Yield, for each measure and each of several new sites, whether one study's range holds."""
    world = World(tuple(rng.lognormal(5.4, 0.6, K).clip(80, 1000).astype(int)))
    keys = {"dataset": world.table(rng, differing_sites(rng, K)), "model": "logistic"}
    keys |= {"label_column": "y", "client_column": "site", "baselines": False, "evaluate_every": 0}
    results = run(**keys, **METHODS[method])
    model = (run(**keys, held_out=0) if method == "refit" else results).model()
    ranges = results.new_site().dropna(subset="low")
    for site in differing_sites(rng, NEW_SITES):
        x, _, expected = world.rows(rng, np.tile(site, (FRESH_ROWS, 1)))
        truth = true_figures(outputs_of(model, x), expected, np.ones(FRESH_ROWS))
        for one in ranges.itertuples():
            yield one.measure, one.low <= truth[one.measure] <= one.high


@pytest.mark.slow
@pytest.mark.parametrize(("K", "method"), CASES if IS_LONG else CASES[:2])
def test_the_range_covers_a_new_sites_true_figures(K, method, out):
    found, studies = [], COUNT // 2 if IS_LONG else 4
    for seed in range(studies):
        found += [(seed, *pair) for pair in covered(np.random.default_rng([K, seed]), K, method)]
        shutil.rmtree(out)
    table = pd.DataFrame(found, columns=["seed", "measure", "covers"])
    coverage, given = table.groupby("measure")["covers"].mean(), table["seed"].nunique() / studies
    print(f"{method}, {K} sites: a range in {given:.0%}; {coverage.round(3).to_dict()}")
    assert given >= 0.5
    least = LEAST if IS_LONG else stats.binom.ppf(1e-3, studies, LEAST) / studies
    assert coverage[["risk", "auc"]].min() >= least


def beside_the_refit(rng):
    """Return four sites' steps, and how far their figures then are from those of a refit."""
    world = World(tuple(rng.lognormal(5.4, 0.9, 4).clip(80, 2000).astype(int)))
    sites = np.column_stack([rng.normal(-0.5, 1.5, 4), rng.lognormal(0, 0.5, 4)])
    keys = {"dataset": world.table(rng, sites), "model": "logistic", "held_out": 0}
    keys |= {"label_column": "y", "client_column": "site", "evaluate_every": 0}
    stepped = run(**keys).clients.set_index("client")
    if "left_out_risk" not in stepped:  # a site has too few of a class
        return pd.DataFrame()
    refit = run(**keys, unseen="each").clients.query("role == 'unseen'").set_index("client")
    gaps = {name: (stepped[f"left_out_{name}"] - refit[name]).abs() for name in ("risk", "auc")}
    ratio = stepped["left_out_observed_over_expected"] / refit["observed_over_expected"]
    return pd.DataFrame(gaps).assign(ratio=(ratio - 1).abs(), step=stepped["left_out_step"])


@pytest.mark.slow
def test_a_trusted_step_is_near_the_refit():
    studies = range(COUNT // 2 if IS_LONG else 3)
    table = pd.concat(beside_the_refit(np.random.default_rng(seed)) for seed in studies).dropna()
    by_trust = table.groupby(table["step"] <= LONGEST_STEP)
    print(by_trust.size(), by_trust.quantile(0.95), by_trust.max(), sep="\n")
    assert (by_trust.quantile(0.95).loc[True, ["risk", "auc", "ratio"]] < [0.02, 0.005, 0.1]).all()
