"""The bound from the rows that the training clients held out."""

import math

from fedgen_flwr.certificates.base import Certificate, FinishedRun, Granted, Verdicts, Withheld
from fedgen_flwr.certificates.evidence import Evidence, effective_samples


class Holdout(Certificate):
    """The exact binomial limit where all held-out rows weigh the same, and otherwise kl⁻¹."""

    def judge(self, run: FinishedRun) -> Verdicts:
        config, history = run.conditions.config, run.conditions.history
        if reason := history.spoils_held_out_rows():
            yield Withheld("holdout", reason)
            return
        samples = effective_samples(run.rows("held"), run.weights)
        exact = samples == run.rows("held").sum() and config.delta <= 0.25
        risk = run.progress.history[-1]["population_risk"]
        # A first model that was picked on these rows needs a bound that holds for each candidate.
        evidence = Evidence(
            "binomial" if exact else "kl", risk, samples, math.log(history.candidates)
        )
        on_test = config.population == "test"
        what = (
            "risk on the test split's distribution"
            if on_test
            else f"population risk{run.conditions.at_mix_of('held-out')}"
        )
        yield Granted("holdout", evidence, what)
