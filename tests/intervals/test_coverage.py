"""How often each kind of interval covers the truth, through the real pipeline.

`make test-coverage` runs enough studies to hold each to 92%, and prints the table of
docs/intervals.md. By default a few run, which show only a gross fault.
"""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.intervals.studies import STUDIES, TABLE, TRIALS, first_trials
from tests.intervals.worlds import World
from tests.support import run

COUNT = int(os.environ.get("FEDGEN_STUDIES", "10"))
LEAST = 0.92
CELL = ["kind", "figure", "trials"]


def intervals_of(name, folder):
    found = []
    for seed in range(COUNT):
        found += STUDIES[name](np.random.default_rng(seed))
        shutil.rmtree(folder, ignore_errors=True)
    table = pd.DataFrame(found).dropna(subset="mean")
    # A method's own mean is taken from the studies with the most trials.
    longest = table["mean"].where(table["trials"] == table["trials"].max())
    own_means = longest.groupby([table["kind"], table["figure"]]).transform("mean")
    table["truth"] = table["truth"].fillna(own_means)
    # This one has no standard error, and so no interval where its trials show no spread.
    table = table[(table["figure"] != "calibration") | table["low"].notna()]
    covers = table["truth"].between(table["low"], table["high"])
    return table.assign(covers=covers, width=table["high"] - table["low"])


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_intervals_cover_and_do_not_widen_with_more_trials(name, out):
    table = intervals_of(name, out)
    cells = table.groupby(CELL, sort=False)["covers"]
    errors = table[table["kind"].isin(["error", "a small site's error", "error at new clients"])]
    widths = errors.groupby(["kind", "trials"])["width"].mean().unstack()
    compared = table.dropna(subset="plain_width")
    print(f"{name}\n{cells.mean().unstack().round(3).to_string()}")

    assert (table["width"] > 0).all()
    if COUNT < 300:
        assert (cells.size() - cells.sum() <= stats.binom.isf(1e-4, cells.size(), 1 - LEAST)).all()
        return
    if len(compared):
        ratio = compared["width"].mean() / compared["plain_width"].mean()
        print(f"width at 10 trials against Student's: {ratio:.2f}\n{widths.round(3).to_string()}")
        assert ratio <= 1.2
    assert (widths.pct_change(axis=1).fillna(0) < 0.01).all(axis=None)
    assert cells.mean().min() >= LEAST


def test_a_studys_first_trials_are_those_of_a_shorter_study():
    world, rng = World((40, 200), spread=1), np.random.default_rng(0)
    keys = TABLE | {"dataset": world.table(rng, world.sites(rng, 2)), "client_column": "site"}
    longer, shorter = (run(**keys, trials=trials) for trials in (TRIALS[2], TRIALS[1]))
    pd.testing.assert_frame_equal(first_trials(longer, TRIALS[1]).means(), shorter.means())
