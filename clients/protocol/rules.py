"""The editions of the key `rules`: every way in which a release's defaults differ from the last.

A stored study or model keeps its edition, and so its figures. Never change a released one.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rules:
    """What an edition does that the first did not.

    Attributes:
        reads_quantities: Dates and numbers with a unit are numbers.
        double_precision: A table stays in float64 where float32 would blur a column.
        checks_header: A first row that looks like data is refused.
        checks_hub_splits: Rows with a hidden label are left out, and `validation` can be the test.
        scales_label: SGD fits a regression's standardised label.
        table_defaults: The user's own data get their own kernel, step sizes and metrics.
        fast_trainers: Networks may train side by side, which changes the rounding.
        counts_traffic_each_way: What goes to a client is counted apart from what it sends.
        rows_count_the_same: The named clients of the user's own data weigh by their size.
        counts_undrawn_clients: The population risk also covers clients that were never drawn.
        guards_against_repeats: Copied rows count once, and a repeated identifier withholds the
            certificates. Earlier editions only warn.
        vets_inputs: Rare categories and row numbers are no inputs, and a column's gaps are one.
        picks_positive_class: Of two classes, the affirmative or the rarer one comes second.
        keeps_declared_types: A file's declared categories and its 16-bit pixels stay what they are.
        measures_each_class: A table of more than two classes gets metrics without asking.
        solves_without_penalty: `weight-decay=0` does not ask for SGD in place of an exact solver.
        freezes_statistics: A frozen layer's normalisation statistics stay, and it is not stored.
        tunes_personal_models: Where clients have models of their own, `tune` judges those.
    """

    reads_quantities: bool = False
    double_precision: bool = False
    checks_header: bool = False
    checks_hub_splits: bool = False
    scales_label: bool = False
    table_defaults: bool = False
    fast_trainers: bool = False
    counts_traffic_each_way: bool = False
    rows_count_the_same: bool = False
    counts_undrawn_clients: bool = False
    guards_against_repeats: bool = False
    vets_inputs: bool = False
    picks_positive_class: bool = False
    keeps_declared_types: bool = False
    measures_each_class: bool = False
    solves_without_penalty: bool = False
    freezes_statistics: bool = False
    tunes_personal_models: bool = False


_SECOND = Rules(
    reads_quantities=True,
    double_precision=True,
    checks_header=True,
    checks_hub_splits=True,
    scales_label=True,
    table_defaults=True,
    fast_trainers=True,
    counts_traffic_each_way=True,
)
_THIRD = replace(
    _SECOND,
    rows_count_the_same=True,
    counts_undrawn_clients=True,
    guards_against_repeats=True,
    vets_inputs=True,
    picks_positive_class=True,
    keeps_declared_types=True,
    measures_each_class=True,
    solves_without_penalty=True,
    freezes_statistics=True,
    tunes_personal_models=True,
)
EDITIONS = {1: Rules(), 2: _SECOND, 3: _THIRD}
LATEST_RULES = max(EDITIONS)
