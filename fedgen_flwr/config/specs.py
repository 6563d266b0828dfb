"""The keys as the nodes get them."""

from collections.abc import Sequence
from typing import TypeVar

from clients.protocol.data import REGRESSION, SYNTHETIC, DataSpec
from clients.protocol.errors import InputError, listing
from fedgen_flwr.config.dictionary import read_dictionary, with_dictionary
from fedgen_flwr.config.keys import Config

T = TypeVar("T")


def data_spec(configs: Sequence[Config]) -> DataSpec:
    """Return how the nodes are to read their data. All settings share it."""
    config, families = configs[0], {config.model: config.family for config in configs}
    regressions, classifiers = (
        [model for model, family in families.items() if target not in family.predicts]
        for target in ("classes", "number")
    )
    classes = config.classes
    if classes == "auto":
        usual = {family.usual_classes.get(config.dataset, "all") for family in families.values()}
        classes = usual.pop() if len(usual) == 1 and not config.sites else "all"
        classes = REGRESSION if regressions or config.dataset == SYNTHETIC else classes
    if regressions and (classifiers or classes != REGRESSION):
        raise InputError(
            f"model={regressions[0]!r} is a regression, and goes with neither a classifier nor "
            "classes. For a linear classifier, set model=logistic, or model=svm features=0."
        )
    if classifiers and classes == REGRESSION:
        raise InputError(
            f"model={classifiers[0]!r} tells classes apart, and this is a regression. Set "
            "model=linear."
        )
    if classes != REGRESSION and config.dataset == SYNTHETIC:
        raise InputError(f"classes={classes!r} does not go with a regression. Leave classes out.")
    if len({(family.inputs, tuple(family.image_size)) for family in families.values()}) > 1:
        raise InputError(
            f"The models {listing(families)} take their inputs in different forms. Run a study for "
            "each, and `fedgen compare` them."
        )
    spec = pick(
        DataSpec,
        config,
        classes=classes,
        inputs=config.family.inputs,
        image_size=tuple(config.family.image_size),
        is_private=any(config.is_private for config in configs),
        trains_on_slice=config.holds_nothing_out,
        dictionary=(),
    )
    if not config.dictionary:
        return spec
    needs_rows = any(c.family.needs_bins or c.class_weight != "none" for c in configs)
    return with_dictionary(spec, read_dictionary(config.dictionary), reserves=needs_rows)


def pick(kind: type[T], config: Config, **replaced: object) -> T:
    """Build a dataclass from the keys that are named like its fields."""
    values = {name: value for name, value in vars(config).items() if name in kind.__annotations__}
    return kind(**values | replaced)
