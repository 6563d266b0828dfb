"""A run's place in its study."""

from dataclasses import dataclass

from fedgen_flwr.certificates.base import Conditions
from fedgen_flwr.config.resolve import Setting
from strategies.schedule import Plan


@dataclass(frozen=True)
class Entry:
    """A planned run.

    Attributes:
        extra: The kind of a run that only serves for comparison. Its number is negative.
        candidates: Under `tune`, the numbers of the runs among which one is picked, with its own.
        compared_with: Those of them that are compared as they train, and so must ride in one stack.
    """

    number: int
    setting: Setting
    conditions: Conditions
    plan: Plan
    extra: str = ""
    candidates: tuple[int, ...] = ()
    compared_with: tuple[int, ...] = ()

    @property
    def stands_for_a_row(self) -> bool:
        """Whether runs.csv will have a row for it, or for the candidate picked in its place."""
        return not self.extra and (not self.candidates or self.candidates[0] == self.number)

    def kind(self, *, by_features: bool) -> object:
        """Return what runs must have in common to ride in one stack."""
        training, algorithm = self.plan.run.training, self.conditions.algorithm
        each_model = algorithm.needs_models and self.plan.algorithm == self.setting.algorithm
        features = (training.gamma, training.seed) if by_features else ()
        layout = tuple(vars(self.conditions.model.layout).values())
        return layout, self.plan.order, each_model, features
