"""The bounds from the training clients' rows that are new to the model."""

import math

from fedgen_flwr.certificates.base import Certificate, FinishedRun, Granted, Verdicts, Withheld
from fedgen_flwr.certificates.evidence import Evidence, effective_samples
from strategies.schedule import Plan


class Holdout(Certificate):
    """The exact binomial limit where all held-out rows weigh the same, and otherwise kl⁻¹."""

    name = "holdout"

    def applies(self, plan: Plan) -> bool:
        return not plan.run.checkpoint

    def judge(self, run: FinishedRun) -> Verdicts:
        config, history = run.conditions.config, run.conditions.history
        if reason := history.spoils_held_out_rows():
            yield Withheld(self.name, reason)
            return
        samples = effective_samples(run.rows("held"), run.weights)
        exact = samples == run.rows("held").sum() and config.delta <= 0.25
        risk = run.progress.history[-1][f"population_{run.loss}"]
        # A first model that was picked on these rows needs a bound that holds for each candidate.
        evidence = Evidence(
            "binomial" if exact else "kl", risk, samples, math.log(history.candidates)
        )
        what = f"population {run.risk}{run.conditions.at_mix_of('held-out')}"
        if config.population == "test":
            what = f"{run.risk} on the test split's distribution"
        yield Granted(self.name, evidence, what)


class Checkpoint(Holdout):
    """The same bound for an earlier round's model, on the shards that it had not yet seen."""

    name = "checkpoint"
    uses_training_rows = True

    def applies(self, plan: Plan) -> bool:
        return bool(plan.run.checkpoint)
