"""Figures that others have published for federated methods, beside ours."""

from collections.abc import Iterator

from experiments.claims import FAILS, HOLDS, UNDECIDED, Claim, Load, at, near
from fedgen_flwr.analysis.intervals import estimate
from fedgen_flwr.analysis.statistics import Sweep

_MCMAHAN = (
    ("iid, batch 10", "mcmahan-iid", "iid", 87),
    ("two shards, batch 10", "mcmahan-shards", "classes", 664),
    ("iid, full batch", "mcmahan-full-batch", "iid", 1474),
    ("two shards, full batch", "mcmahan-full-batch", "classes", 1796),
)
_NIID_BENCH = {"fedavg": 0.9889, "fedprox": 0.9902, "scaffold": 0.9907, "fednova": 0.9803}
_FLAMBY = {"fedavg": 0.748, "fedprox": 0.748, "scaffold": 0.748, "fedadam": 0.779}
_FLAMBY_POOLED = 0.795
_FLAMBY_ALLOWANCE = 0.052
"""Two standard errors of an accuracy on their one split of 254 test rows."""


def mcmahan_claims(load: Load) -> Iterator[Claim]:
    """Table 1 of McMahan et al. (2017): the rounds that federated averaging needs for 97%."""
    for name, recipe, partition, published in _MCMAHAN:
        curves = load(recipe).rounds
        if "partition" in curves:
            curves = curves[curves["partition"] == partition]
        reached = curves[curves["population_risk"] <= 0.03].groupby("trial")["round"].min()
        missing, last = curves["trial"].nunique() - len(reached), curves["round"].max()
        in_time = int((reached <= published).sum())
        verdict = HOLDS if in_time == len(reached) + missing else UNDECIDED
        if not in_time and (not missing or last >= published):
            verdict = FAILS
        counts = [*map(str, sorted(reached)), *[f"over {last}"] * missing]
        yield Claim(f"{name}: at most {published:,} rounds", ", ".join(counts), verdict)


def niid_bench_claims(load: Load) -> Iterator[Claim]:
    """The best test accuracies under Dirichlet(0.5), from Flower's replication of NIID-Bench."""
    for name, curve in load("niid-bench").rounds.groupby("strategy", sort=False):
        accuracy, published = 1 - curve["population_risk"], _NIID_BENCH[str(name)]
        yield Claim(
            f"{name}: {published:.2%}, within 1 point",
            f"{accuracy.max():.2%} at best, {accuracy.iloc[-1]:.2%} in the last round",
            HOLDS if abs(accuracy.max() - published) <= 0.01 else FAILS,
        )


def flamby_claims(load: Load) -> Iterator[Claim]:
    """The accuracies on FLamby's Fed-Heart-Disease."""

    def claim(name: str, runs: Sweep, published: float) -> Claim:
        accuracy = estimate(1 - runs.by_trial("population_risk").to_numpy())
        text = f"{name}: {published}, within {_FLAMBY_ALLOWANCE}"
        return near(text, accuracy, published, _FLAMBY_ALLOWANCE)

    yield claim("pooled", load("flamby-heart-pooled").sweep, _FLAMBY_POOLED)
    for name, published in _FLAMBY.items():
        yield claim(name, at(load("flamby-heart").sweep, "strategy", name), published)
