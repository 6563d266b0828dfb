"""What a certificate is: its setting, the evidence that it needs, and its value."""

from collections.abc import Iterator
from dataclasses import dataclass

from clients.protocol.algorithm import Round
from clients.protocol.arrays import Arrays
from clients.protocol.messages import Sums
from fedgen_flwr.bounds.risk import FEWEST_SAMPLES
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.evidence import Evidence
from fedgen_flwr.config.setting import Setting
from strategies.schedule import Plan

TOO_FEW_ROWS = f"it needs at least {FEWEST_SAMPLES} training rows"


@dataclass(frozen=True)
class Granted:
    """A bound that holds with probability 1 - delta. One on an expected gap always holds."""

    name: str
    evidence: Evidence
    about: About


@dataclass(frozen=True)
class Withheld:
    """A bound whose condition fails. The reason follows the word 'because'."""

    name: str
    reason: str


Verdict = Granted | Withheld
Verdicts = Iterator[Verdict]


class Certificate:
    """One or a few bounds that rest on the same evidence.

    Attributes:
        uses_training_rows: If so, its bounds must hold for every candidate that `tune` had.
    """

    uses_training_rows = False

    def applies(self, setting: Setting, plan: Plan) -> bool:
        """Whether the certificate is for this run.

        By default it is for a classifier's last model, on rows that are independent one by one.
        """
        run = plan.run
        is_ruled_out = run.checkpoint or setting.config.group_column or setting.beyond_theory
        return bool(run.task.classes) and not is_ruled_out

    def with_needs(self, setting: Setting, plan: Plan) -> Plan:
        """Return the plan with the measurements and the kept models that this certificate needs."""
        return plan

    def observe(self, plan: Plan, round_: Round, sums: Sums) -> Arrays:
        """Return what to add to a run's `tallies`, given the sums of a round's training."""
        return {}

    def judge(self, run: Entry) -> Verdicts:
        """Yield the bounds on a finished run, or why they are withheld; nothing if none applies."""
        raise NotImplementedError
