"""Studies in the made-up worlds. Each yields its intervals, with the truth that they are for.

A truth of NaN stands for the method's own mean, which is taken over all studies of that kind.
"""

from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from scipy import special, stats

import fedgen_flwr
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.report.watcher import Watcher
from tests.intervals.worlds import FRESH_ROWS, SLOPES, World, outputs_of, true_figures
from tests.support import ROOT, command, run

TRIALS = (1, 2, 3, 10)
TABLE = {"label_column": "y", "model": "logistic", "certificates": False, "nodes": 1}
QUICK = {"evaluate_every": 0, "trials": max(TRIALS)}


class Interval(NamedTuple):
    kind: str
    figure: str
    trials: int
    mean: float
    low: float
    high: float
    truth: float = np.nan
    plain_width: float = np.nan


def first_trials(results, trials):
    """Return the results that a study of fewer trials would have had."""
    fewer = fedgen_flwr.load(results.path)
    for name in ("runs", "clients", "baselines"):
        if len(table := getattr(results, name)):
            setattr(fewer, name, table[table["trial"] < trials])
    return fewer


def ends(row, figure):
    return row[figure], row[f"{figure}_low"], row[f"{figure}_high"]


def plain_width(runs):
    """Return the width of Student's interval with Nadeau and Bengio's correction."""
    factor = 1 / len(runs) + (runs["held_out_rows"] / runs["train_rows"]).mean()
    return 2 * stats.t.ppf(0.975, len(runs) - 1) * runs["population_risk"].std() * np.sqrt(factor)


def study(world, rng, keys, *, draws_sites=False):
    sites = world.sites(rng if draws_sites else np.random.default_rng(0), len(world.sizes))
    named = {"client_column": "site", "baselines": False} if len(sites) > 1 else {"K": 2}
    named |= {"group_column": "patient"} if world.visits > 1 else {}
    named |= {"classes": "0 vs 1"} if world.classes == 2 else {}
    named |= {"dictionary": str(ROOT / "tests/intervals/world.toml")} if "epsilon" in keys else {}
    return sites, run(dataset=world.table(rng, sites), **TABLE | QUICK | named | keys)


def levels(rng, world, **keys):
    """The errors and metrics of the trained models: at all clients, and at the smallest."""
    sites, results = study(world, rng, keys)
    site = np.arange(FRESH_ROWS * min(len(sites), 4)) % len(sites)
    x, _, expected = world.rows(rng, sites[site])
    sizes = results.clients.query("run == 0")["train_rows"].to_numpy(float)
    is_by_size = len(sites) > 1 and "weights" not in keys
    weights = sizes[site] if is_by_size else np.ones(len(site))
    overall, smallest = [], []
    for number in results.runs["run"]:
        model = results.model(number)
        outputs, own = outputs_of(model, x), site == 0
        overall.append(true_figures(outputs, expected, weights, model.card.threshold))
        if len(sites) >= 10:
            errors = 1 - expected[np.arange(len(x)), outputs.argmax(axis=1)]
            overall[-1]["worst"] = pd.Series(errors).groupby(site).mean().max()
        if len(sites) > 1:
            smallest.append(true_figures(outputs[own], expected[own], weights[own]))
    for trials in TRIALS:
        fewer, truths = first_trials(results, trials), pd.DataFrame(overall[:trials])
        means = fewer.means().iloc[0]
        for name in truths:
            if (figure := f"population_{name}") in means:
                truth = truths[name][fewer.runs[figure].notna().to_numpy()].mean()
                kind = "error" if name == "risk" else "metrics"
                plain = plain_width(fewer.runs) if name == "risk" and trials == 10 else np.nan
                yield Interval(kind, name, trials, *ends(means, figure), truth, plain)
        gap = truths["risk"].mean() - means["empirical_risk"]
        yield Interval("gap", "risk", trials, *ends(means, "generalization_error"), gap)
        yield Interval("training error", "risk", trials, *ends(means, "empirical_risk"))
        if "worst" in truths:
            worst = ends(means, "worst_tenth_risk")
            yield Interval("worst tenth", "risk", trials, *worst, truths["worst"].mean())
        if smallest:
            yield from at_one_site(fewer, pd.DataFrame(smallest[:trials]), trials)


def at_one_site(results, truths, trials):
    from fedgen_flwr.analysis.breakdowns import over_trials

    rows = results.clients.query("client == 'site 000'")
    for name in truths.columns.intersection(["risk", *results.summary["metrics"]]):
        found = over_trials(results, rows, name)
        truth = truths[name][rows[name].notna().to_numpy()].mean()
        kind = "a small site's error" if name == "risk" else "a small site's metrics"
        yield Interval(kind, name, trials, found.mean, found.low, found.high, truth)


def new_clients(rng, world, **keys):
    """The mean over sites like the unseen ones. A run's figure is that of a set of them."""
    _, results = study(world, rng, keys, draws_sites=True)
    truths = []
    together = (results.clients.query("run == 0")["role"] == "unseen").sum()
    sets = 10 if results.summary["metrics"] else 1  # the error is the same for any sets
    for number in results.runs["run"]:
        new = world.sites(rng, sets * together if sets > 1 else FRESH_ROWS)
        x, _, expected = world.rows(rng, new.repeat(FRESH_ROWS // len(new), axis=0))
        outputs = outputs_of(results.model(number), x)
        parts = zip(np.split(outputs, sets), np.split(expected, sets), strict=True)
        figures = [true_figures(*part, np.ones(len(x) // sets)) for part in parts]
        truths.append(pd.DataFrame(figures).mean())
    truths = pd.DataFrame(truths)
    for trials in TRIALS:
        means = first_trials(results, trials).means().iloc[0]
        own = truths[(results.runs["trial"] < trials).to_numpy()].mean()
        for name in own.index:
            if (figure := f"unseen_{name}") in means:
                kind = "error at new clients" if name == "risk" else "metrics at new clients"
                yield Interval(kind, name, trials, *ends(means, figure), own[name])
        yield Interval("gap to new clients", "risk", trials, *ends(means, "participation_gap"))


def differences(rng, world, key, figure="population_risk", **keys):
    results = study(world, rng, keys)[1]
    for trials in TRIALS[1:]:
        found = first_trials(results, trials).differences(key, figure).iloc[0]
        yield Interval("paired difference", figure, trials, *found[["mean", "low", "high"]])


def named_data(rng):
    """Levels, differences and slopes on a named data set, whose trials draw the rows anew."""
    keys = {"dataset": "synthetic-regression", "model": "linear", "K": [4, 16], "n": 40}
    results = run(**keys, R=1, seed=int(rng.integers(1 << 30)), certificates=False, **QUICK)
    for trials in TRIALS[1:]:
        fewer = first_trials(results, trials)
        for figure in ("population_risk", "generalization_error"):
            yield Interval("named data", figure, trials, *ends(fewer.means().iloc[0], figure))
        slope = fewer.slopes().query("figure == 'population_risk'").iloc[0]
        yield Interval("slope", "risk", trials, *slope[["slope", "low", "high"]])


def digits(rng):
    keys = {"model": "logistic", "K": 4, "n": 100, "R": 1, "epochs": 3, "certificates": False}
    results = run(**keys, seed=int(rng.integers(1 << 30)), nodes=1, **QUICK)
    for trials in TRIALS[1:]:
        means = first_trials(results, trials).means().iloc[0]
        for figure in ("population_risk", "generalization_error"):
            yield Interval("named data", figure, trials, *ends(means, figure))


def unpaired(rng):
    """`fedgen compare`, of two studies that have other rows."""
    keys = {"dataset": "synthetic-regression", "model": "linear", "R": 1, "K": 4, **QUICK}
    both = [run(**keys, n=n, seed=int(rng.integers(1 << 30)), nodes=1) for n in (20, 80)]
    for trials in TRIALS[1:]:
        found = fedgen_flwr.compare(*(first_trials(one, trials) for one in both)).iloc[1]
        figure = "population_risk_difference"
        yield Interval("unpaired difference", "risk", trials, *ends(found, figure))


def measured_app(rng, world):
    """The figures of another app's one run, from its clients' answers."""
    from fedgen_flwr.flower.measured.record import Record
    from fedgen_flwr.flower.measured.replies import ClientAnswer, Score

    def true_errors(count):
        return special.expit(-1.5 + world.spread * rng.normal(size=count))

    rows, errors = np.array(world.sizes * 2), true_errors(2 * len(world.sizes))
    is_unseen = np.arange(len(rows)) >= len(world.sizes)
    scores = map(Score, rng.binomial(rows, errors) / rows, rows)
    answers = list(map(ClientAnswer, map(str, range(len(rows))), is_unseen, scores))
    record = Record(Keys.parse({"delta": 0.05}), Watcher(), "app")
    with mock.patch.object(fedgen_flwr.Results, "report"), record.recording():
        record.add_round(1, answers, 0)
    found = fedgen_flwr.load(record.folder.path).means().iloc[0]
    truths = {
        "population_risk": errors[~is_unseen].mean(),
        "unseen_risk": true_errors(10_000).mean(),
    }
    for figure, truth in truths.items():
        yield Interval("another app", figure, 1, *ends(found, figure), truth)


def drift_bands(rng, world):
    """The bands of the figure on drift, in a world that has none."""
    from fedgen_flwr.analysis.intervals import of_trained_models

    sites = world.sites(rng, 1)
    table = world.table(rng, sites).assign(day=lambda rows: rows.index)
    results = run(dataset=table, time_column="day", K=2, R=5, metrics="", **TABLE)
    last = results.rounds.dropna(subset="next_risk").iloc[-1]
    x, _, expected = world.rows(rng, sites[[0] * FRESH_ROWS])
    # The last model stands in for the one of the round before, whose error is nearly the same.
    truth = true_figures(outputs_of(results.model(), x), expected, np.ones(len(x)))["risk"]
    for name in ("next_risk", "latest_risk"):
        found = of_trained_models(np.array([last[name]]), last[f"{name}_se"], 1, (0, 1))
        yield Interval("drift", name, 1, found.mean, found.low, found.high, truth)


def effects(rng, world):
    """The effect of the first input. A patient's own level shrinks it, so there of the last."""
    keys = {"model": "effects", "trials": 1, "K": len(world.sizes)} | (
        {} if world.classes else {"classes": "none"}
    )
    table = study(world, rng, keys)[1].coefficients()
    for at in (3,) if world.visits > 1 and world.classes else (0, 3):
        yield Interval("effects", "abcd"[at], 1, *ends(table.iloc[at], "coefficient"), SLOPES[at])


def new_file(rng, world):
    """`fedgen evaluate`, on a file of 60 new rows."""
    sites, results = study(
        world, rng, {"trials": 1, "model": "logistic" if world.classes else "linear"}
    )
    World((60,), world.classes).table(rng, sites).to_csv(
        path := results.path / "new.csv", index=False
    )
    found = command("evaluate", results.path, path, "--json").json
    x, _, expected = world.rows(rng, sites[[0] * FRESH_ROWS])
    truth = true_figures(outputs_of(results.model(), x), expected, np.ones(len(x)))["risk"]
    yield Interval("a new file", "risk", 1, found["risk"], found["low"], found["high"], truth)


UNEQUAL = World((30, 50, 120, 470), spread=0.7)
SKEWED = {"spread": 0.3, "skewed": True}
MLP = {"model": "mlp", "hidden": "16", "epochs": 2, "R": 2}
FURTHER = {"metrics": "calibration,log-loss", "target_sensitivity": 0.8}
STUDIES = {
    "670 rows": lambda rng: levels(rng, World()),
    "100 rows": lambda rng: levels(rng, World((100,))),
    "unequal sites": lambda rng: levels(rng, UNEQUAL),
    "unequal sites that count the same": lambda rng: levels(rng, UNEQUAL, weights="uniform"),
    "ten small sites": lambda rng: levels(rng, World((60,) * 10, spread=0.7), metrics=""),
    "a rare class": lambda rng: levels(rng, World(level=-4)),
    "groups": lambda rng: levels(rng, World((200,), visits=8)),
    "mlp": lambda rng: levels(rng, World(), **MLP),
    "epsilon": lambda rng: levels(rng, World(), epsilon=1, passes=2),
    "three classes": lambda rng: levels(rng, World(classes=3)),
    "a number": lambda rng: levels(rng, World(UNEQUAL.sizes, 0, spread=0.7), model="linear"),
    "further metrics": lambda rng: levels(rng, World(), **FURTHER),
    "five sites in turn": lambda rng: new_clients(
        rng, World((150,) * 5, spread=1), unseen="each", R=4
    ),
    "five skewed sites in turn": lambda rng: new_clients(
        rng, World((300,) * 5, **SKEWED), unseen="each", metrics="", R=4
    ),
    "a fifth of 25 sites": lambda rng: new_clients(
        rng, World((40, 60, 80, 120, 200) * 5, spread=1), unseen=0.2, metrics="auc", R=4
    ),
    "a fifth of 100 skewed sites": lambda rng: new_clients(
        rng, World((50,) * 100, **SKEWED), unseen=0.2, metrics="", R=4
    ),
    "dealt clients": lambda rng: new_clients(rng, World(), K=4, unseen=3, metrics=""),
    "two penalties": lambda rng: differences(
        rng, World(), "weight-decay", weight_decay=[0.0001, 0.3], metrics=""
    ),
    "two networks": lambda rng: differences(rng, World(), "lr", **MLP, lr=[0.02, 0.2], metrics=""),
    "two budgets": lambda rng: differences(
        rng, World(), "epsilon", epsilon=[0.3, 3], passes=1, metrics=""
    ),
    "synthetic regression": named_data,
    "digits": digits,
    "two studies": unpaired,
    "another app": lambda rng: measured_app(rng, World((30, 50, 120, 200, 470), spread=0.5)),
    "rows in time": lambda rng: drift_bands(rng, World()),
    "odds ratios": lambda rng: effects(rng, World((20, 40, 100, 240), spread=1)),
    "odds ratios in groups": lambda rng: effects(rng, World((10,) * 4, spread=0.5, visits=8)),
    "differences in groups": lambda rng: effects(rng, World((10,) * 4, 0, spread=1, visits=8)),
    "differences in 12 groups": lambda rng: effects(rng, World((12,), 0, visits=8)),
    "a new file of classes": lambda rng: new_file(rng, World()),
    "a new file of numbers": lambda rng: new_file(rng, World(classes=0)),
}
