"""The bounds from the training clients' rows that are new to the model."""

import math
from dataclasses import replace

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.errors import InputError
from clients.protocol.run import RowSet
from fedgen_flwr.certificates.base import Certificate, Granted, Verdicts, Withheld
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.evidence import Evidence, effective_samples
from fedgen_flwr.config.setting import Setting
from strategies.schedule import Plan


def held_out_evidence(risk: float, rows: Array, weights: Array, delta: float) -> Evidence:
    """Ask for the exact binomial limit where all rows weigh the same, and otherwise for kl⁻¹.

    Where clients differ, the binomial limit holds only for a delta of at most 1/4.
    """
    samples = effective_samples(rows, weights)
    is_binomial = samples == rows.sum() and delta <= 0.25
    return Evidence("binomial" if is_binomial else "kl", risk, samples, 0.0)


class Holdout(Certificate):
    """The bound on the rows that the clients held out."""

    name = "holdout"

    def applies(self, setting: Setting, plan: Plan) -> bool:
        return not plan.run.checkpoint

    def judge(self, run: Entry) -> Verdicts:
        config, history = run.config, run.setting.history
        if reason := history.spoils_held_out_rows():
            yield Withheld(self.name, reason)
            return
        risk = run.figures[f"population_{run.loss}"]
        rows, weights = run.sizes(RowSet.HELD_OUT), run.weights(RowSet.HELD_OUT)
        if run.plan.run.pools_rows:
            # No client weighs more in the certified risk than in the pooled one, over this divisor.
            divisor = (rows / rows.sum() * weights.sum() / weights).min()
            evidence = replace(held_out_evidence(risk, rows, rows, config.delta), divisor=divisor)
        else:
            evidence = held_out_evidence(risk, rows, weights, config.delta)
        if config.group_column:  # a group's share of errors is not just 0 or 1
            evidence = replace(evidence, method="kl")
        # A first model that was picked on these rows needs a bound that holds for each candidate.
        evidence = replace(evidence, complexity=math.log(history.candidates))
        yield Granted(self.name, evidence, run.about(RowSet.HELD_OUT))


class Checkpoint(Holdout):
    """The hold-out bound for an earlier round's model, on the shards that it had not yet seen."""

    name = "checkpoint"
    uses_training_rows = True

    def applies(self, setting: Setting, plan: Plan) -> bool:
        return bool(plan.run.checkpoint)


def require_later_shards(plan: Plan, setting: Setting) -> None:
    """Refuse a checkpoint that some client could not score on rows that are new to it."""
    if setting.history.same_data:
        raise InputError(
            "held-out=checkpoint would score the first model on rows that it has trained on. Set "
            "held-out=plan."
        )
    shards, _, seen = plan.shards_in(plan.run.checkpoint + 1)
    if not np.all((np.array(seen) > 0) & (np.array(seen) < shards)):
        raise InputError(
            f"held-out=checkpoint needs every client to train both before and after round "
            f"{plan.run.checkpoint}. Raise per-round or R, or set held-out=plan."
        )
