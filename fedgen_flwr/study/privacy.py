"""The server's side of `epsilon`: each run's noise, a model's ε, and the sites' budgets."""

import math
from collections.abc import Sequence

import numpy as np

from clients.protocol.accounting import USUAL_DELTA, delta_for, epsilon_of, mu_for
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.run import Noise
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.config.keys import Config
from fedgen_flwr.results.cards import Privacy
from strategies.data_summary import DataSummary
from strategies.schedule import Plan

_ROUNDING = 1e-9


def noise_for(config: Config, plan: Plan) -> Noise:
    """Return the least noise with which a run has its ε."""
    mu = mu_for(config.epsilon, delta_for(sum(plan.rows)))
    return Noise(config.row_clip, math.sqrt(_steps_of_a_row(plan).max()) / mu)


def _steps_of_a_row(plan: Plan) -> Array:
    """Return in how many steps each client's rows are. Of disjoint shards, a row is in one."""
    visits = plan.visits if plan.all_rows else np.minimum(plan.visits, 1)
    return plan.run.training.epochs * visits * (plan.run.rounds // plan.R)


def privacy_of(entry: Entry) -> Privacy | None:
    """Return the ε of a run's model. It counts all runs on the same rows that have shaped it."""
    config, history = entry.config, entry.setting.history
    is_tuned = entry.setting.candidates > 1  # by validation rows, which have no noise
    if not config.is_private or history.mu == math.inf or is_tuned:
        return None
    delta, runs = delta_for(sum(entry.plan.rows)), 1 + history.private_runs
    mu = math.hypot(mu_for(config.epsilon, delta), history.mu)
    epsilon = config.epsilon if runs == 1 else epsilon_of(mu, delta)
    return Privacy(epsilon, delta, mu, runs, history.is_vouched_for, covers_the_file=True)


def require_budgets(entries: Sequence[Entry], data: DataSummary) -> None:
    """Refuse a study that some site would stop half-way."""
    if data.simulated:
        return
    costs = {site.site: 0.0 for site in data.descriptions}
    for entry in entries:
        plan = entry.plan
        if noise := plan.run.noise:
            for name, steps in zip(plan.clients, _steps_of_a_row(plan), strict=True):
                costs[data.site_of[name].site] += steps / noise.multiplier**2
    for site in data.descriptions:
        if not (site.budget and costs[site.site]):
            continue
        (most, spent), cost = site.budget, costs[site.site]
        allowed = mu_for(most, USUAL_DELTA) ** 2
        if spent + cost > allowed * (1 + _ROUNDING):
            needed, left = (
                epsilon_of(math.sqrt(max(part, 0)), USUAL_DELTA) for part in (cost, allowed - spent)
            )
            raise InputError(
                f"This study's {len(entries):,} run(s) together would spend epsilon={needed:.3g} "
                f"at site {site.site}. Its budget of {most:g} has room for one study of "
                f"{math.floor(100 * left + 1e-6) / 100:g}. Lower epsilon or trials, or sweep less."
            )
