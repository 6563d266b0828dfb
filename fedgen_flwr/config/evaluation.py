"""After which rounds a run is scored, beside its last."""

from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.membership import Members
from strategies.data_summary import DataSummary

_TRACED_TRIALS = 3
_MOST_TRACED_ROUNDS = 50
_FEWEST_CURVE_POINTS = 10
_MOST_SCORED_CLIENTS = 500_000
_MANY_FEATURES = 300_000_000
"""Beyond this they outgrow the default memory, and each evaluation computes them anew."""


def evaluated_rounds(
    config: Config, members: Members, data: DataSummary, trial: int, *, in_sweep: bool
) -> frozenset[int]:
    """Resolve the key `evaluate-every` for one run."""
    rounds = config.total_rounds
    if config.evaluate_every != "auto":
        return frozenset(range(0, rounds, config.evaluate_every or rounds)[1:])
    has_features = config.has_own_data and "features" in config.family.input_keys
    untraced = trial >= _TRACED_TRIALS and config.schedule != "epochs"
    if config.follows_time:  # the test for drift uses every round
        count = rounds
    elif not config.family.is_light:
        # Scoring a row costs about a third of training on it, and may take a fifth of the time.
        scored = sum(members.rows) + _held_out_rows(config, members, data)
        count = 3 * trained_rows(config, members.rows) // (4 * scored)
    elif untraced or (has_features and data.rows * config.features > _MANY_FEATURES):
        count = 1
    elif config.solver == "exact" and config.family.guarded_algorithm and data.min_count > 1:
        count = _FEWEST_CURVE_POINTS  # of many rounds, which change the error little
    else:
        count = _MOST_TRACED_ROUNDS if in_sweep else rounds
    if config.schedule == "epochs":  # where methods are compared by their learning curves
        count = max(count, _FEWEST_CURVE_POINTS)
    if config.per_round and not config.follows_time:  # an evaluation scores all clients
        count = min(count, _MOST_SCORED_CLIENTS // len(members.rows))
    count = min(max(count, 1), rounds)
    return frozenset(rounds * point // count for point in range(1, count))


def trained_rows(config: Config, rows: tuple[int, ...]) -> int:
    """Return how many rows a run's clients step through in all."""
    if config.schedule == "steps":
        return config.steps * sum(min(config.batch_size, n) for n in rows)
    if config.schedule == "epochs":
        drawn = config.per_round or len(rows)
        return sum(rows) * config.epochs * config.R * min(drawn, len(rows)) // len(rows)
    return sum(rows) * config.epochs * config.passes


def _held_out_rows(config: Config, members: Members, data: DataSummary) -> int:
    if config.population == "test":
        return data.descriptions[0].test_rows
    total = data.rows
    if config.has_named_clients:
        total = sum(data.clients[name].rows for name in members.clients + members.unseen)
    return max(total - sum(members.rows), 0)
