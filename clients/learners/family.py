"""What FedGen must know of a kind of model before any is built, and after it is stored."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from clients.protocol.algorithm import Algorithm


class Keys(Protocol):
    """A setting's values by key, as in `keys['batch-size']`."""

    def __getitem__(self, key: str) -> Any: ...


@dataclass(frozen=True)
class DataFacts:
    """The form of a study's data. Nothing in it is fitted on a row, or depends on K, n or R.

    Attributes:
        shape, classes: As in `Task`.
        is_own: Whether they are the user's, and none of the named data sets.
        squared_length: A standardised row's, on average; 0 unless the data are a table.
    """

    shape: tuple[int, ...]
    classes: int
    is_own: bool
    squared_length: float

    @property
    def length(self) -> float:
        """A standardised row's or image's typical length, with a 1 for the intercept."""
        return math.sqrt((self.squared_length or math.prod(self.shape)) + 1)

    @property
    def gets_table_defaults(self) -> bool:
        """Whether step sizes are to follow `squared_length`. docs/models.md says why."""
        return bool(self.is_own and self.squared_length)


@dataclass(frozen=True)
class PrivateSteps:
    """What suits a model under `epsilon`. Its defaults follow from this and the counts of rows.

    Attributes:
        clip: The length to which a row's gradient is cut.
        noise: The deviation that all the noise may add to each parameter of the final model.
        most_lr: The largest step size at which steps on whole shards stay stable.
        steps: In how many steps a row takes part.
        anneal: The share of its first value to which the step size falls.
        most_batches: Into how many batches a shard is cut at most, if the noise allows.
    """

    clip: float = 2.0
    noise: float = 0.07
    most_lr: float = 1.5
    steps: int = 40
    anneal: float = 1.0
    most_batches: int = 1


@dataclass(frozen=True)
class Family:
    """A kind of model. A learner's class, or a factory, has it as its attribute `family`.

    Attributes:
        title: How a report names it, such as 'a support vector machine'.
        predicts: Its targets: 'classes', 'number' or both.
        defaults: What these keys become when they are `auto`.
        defaults_for: Returns further defaults, for a setting and its data.
        private_steps: Returns what suits private training, for a setting and its data.
        refusal: Returns why it cannot take a setting and its data, with the remedy; or ''.
        algorithm: Its own way of fitting, which `solver=exact` means; a class or a built-in name.
        guarded_algorithm: The built-in one that replaces `algorithm` under the cell rule, if any.
        fitted_by: How a report names its own way of fitting.
        solver_keys: The keys of SGD that it acts on too. Its fields get the values of `Training`.
        has_sgd: Whether its learner can `train`. If not, its algorithm is the only way.
        needs_torch: Whether it is refused where PyTorch is not installed.
        is_light: Whether it runs on the CPU alone, and is cheap enough to score in every round.
        gets_baselines: Whether it is quick enough to be trained by each client alone, too.
        is_affine: Whether its outputs are affine in its encoded inputs. It can then be exported.
        has_coefficients: Whether it is affine in the inputs, and predicts a number or log odds.
        grows: Whether it has a part for each round, so that it needs `Training.rounds`.
        needs_bins: Whether it needs `Task.edges`.
        needs_columns: Whether it needs `Task.columns`.
        makes_predictions: If False, it is fitted for its estimates. No row is held out or scored,
            and the cell rule refuses where it would change one.
        needs_secure_sums: Whether a site with a policy sends its algorithm's sums only masked.
        reveals_rows: Whether, without noise, even all sites' total update can be solved for rows.
        scales_label: Whether a module of it predicts a regression's standardised label.
        input_keys: The keys that decide what its parameters mean, beside their number.
        inputs: How a module gets its rows: 'standardised', 'raw' as floats, or as 'integers'.
        image_size: The height and width to which every image is resized, if any.
        usual_classes: What the key `classes` becomes on some named data sets.
    """

    title: str = ""
    predicts: tuple[str, ...] = ("classes", "number")
    defaults: Mapping[str, Any] = field(default_factory=dict)
    defaults_for: Callable[[Keys, DataFacts], Mapping[str, Any]] = lambda keys, data: {}
    refusal: Callable[[Keys, DataFacts], str] = lambda keys, data: ""
    algorithm: type[Algorithm] | str = ""
    guarded_algorithm: str = ""
    has_sgd: bool = True
    needs_torch: bool = False
    is_light: bool = False
    gets_baselines: bool = False
    is_affine: bool = False
    has_coefficients: bool = False
    scales_label: bool = False
    input_keys: tuple[str, ...] = ()
    usual_classes: Mapping[str, str] = field(default_factory=dict)
    fitted_by: str = "an exact solver"
    solver_keys: tuple[str, ...] = ()
    grows: bool = False
    needs_bins: bool = False
    needs_columns: bool = False
    makes_predictions: bool = True
    needs_secure_sums: bool = False
    reveals_rows: bool = True
    inputs: Literal["standardised", "raw", "integers"] = "standardised"
    image_size: tuple[int, ...] = ()
    private_steps: Callable[[Keys, DataFacts], PrivateSteps] = lambda keys, data: PrivateSteps()


def rounded(value: float) -> float:
    """Keep three digits of a default, so that a stored configuration is easy to read."""
    return float(f"{value:.3g}")
