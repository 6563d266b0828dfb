"""Keys that do not go with each other, or with the data: one table, checked in its order.

`idle_keys.py` has the keys that would have no effect, and `membership.py` what depends on counts.
"""

from typing import TypeAlias

from clients.protection.policy import FEWEST_PARTIES
from clients.protocol.data import SYNTHETIC
from clients.protocol.errors import InputError
from fedgen_flwr.config.defaults import Facts
from fedgen_flwr.config.dictionary import read_dictionary
from fedgen_flwr.config.keys import MOST_ROUNDS, Config

Refusals: TypeAlias = list[tuple[object, str]]
"""Each row says whether a setting is refused, and with which message."""

_MOST_PARTIES = 100
_EVERY_TOTAL = (
    "Secure sums need every site in every total, since two totals give away their difference."
)


def check_requirements(config: Config, facts: Facts) -> None:
    """Refuse a setting, whose defaults are filled in, at the first row that applies to it."""
    for applies, message in refusals(config, facts):
        if applies:
            raise InputError(message)
    if reason := config.family.refusal(config, facts.form(config)):
        raise InputError(reason)


def _under_epsilon(c: Config, facts: Facts) -> Refusals:
    conflicts = {
        f"model={c.model}, which is fitted from exact sums": not c.family.has_sgd,
        "solver=exact, whose sums have no noise": c.solver == "exact",
        "schedule=steps, which has no fixed number of steps for a row": c.schedule == "steps",
        f"partition={c.partition}, where a row's client depends on other rows' labels": (
            c.partition not in ("iid", "natural", "unequal")
        ),
        "time-column, where a row's shard depends on other rows' times": c.follows_time,
        "class-weight, which repeats a row by its label": c.class_weight != "none",
        "target-sensitivity, whose threshold comes from rows without noise": c.target_sensitivity,
        f"local={c.local}, whose steps FedGen cannot clip row by row": c.local,
        "normalisation=estimate, which reads the rows without noise": c.normalisation == "estimate",
        f"optimizer={c.optimizer}, since private steps are those of SGD": c.optimizer != "sgd",
        "personalise, which trains without noise": c.personalise,
        "baselines, which train without noise": c.baselines,
        "fault, which acts outside the noisy steps": c.has_fault,
        "contraction, whose two runs would have to share their noise": c.contraction,
    }
    return [
        *(
            (applies, f"epsilon does not go with {what}. Leave one of the two out.")
            for what, applies in conflicts.items()
        ),
        (
            facts.data.schema.columns and not c.dictionary,
            "On a table, epsilon needs a data dictionary, or the model's file would hold exact "
            "means and categories. Draft one with `fedgen dictionary TABLE > dictionary.toml`, "
            "check it, set public = true in it, and add dictionary=dictionary.toml.",
        ),
        (
            c.dictionary and not read_dictionary(c.dictionary).is_public,
            f"dictionary={c.dictionary} is not marked as public, and epsilon does not cover it. "
            "Check that its ranges and categories may be published, and then set public = true "
            "in it.",
        ),
        (
            facts.data.reserves and not c.dictionary,
            "Under epsilon nothing may be scaled by the rows, as images of 16 bits are. Save "
            "them as uint8, or scale them yourself by public constants and save them as floats.",
        ),
        (
            facts.clients.is_own and not facts.spec.names_classes,
            "Under epsilon the classes must not follow from the rows. List them in the key "
            "classes, as in classes=cat,dog.",
        ),
    ]


def refusals(c: Config, facts: Facts) -> Refusals:
    """Return the table for one setting."""
    data, clients = facts.data, facts.clients
    classes, test_rows = len(data.schema.classes), data.descriptions[0].test_rows
    leaves_out_some = c.has_named_clients and len(data.clients) - len(clients.fixed_unseen) != c.K
    is_in_turn = c.unseen == "each" and c.family.makes_predictions
    has_other_rows = (c.unseen and not is_in_turn) or clients.fixed_unseen or c.population == "test"
    needs_new_rows = c.baselines or c.time_column or c.personalise or c.target_sensitivity
    measures_new_rows = c.trials * c.repeats > 1 or has_other_rows or needs_new_rows
    of_privacy = _under_epsilon(c, facts) if c.is_private else []
    return [
        *of_privacy,
        (
            c.shard_size and c.n != c.R * c.shard_size,
            f"n={c.n} and shard-size={c.shard_size} both set n. Give one.",
        ),
        (
            c.has_named_clients and not data.clients,
            "partition='natural' needs data that name clients. Set client-column.",
        ),
        (
            c.has_named_clients and c.population == "test",
            "population='test' would measure named clients on rows that are not theirs. Leave it "
            "out, or set partition=iid.",
        ),
        (
            not c.has_named_clients and not data.simulated,
            f"partition={c.partition!r} would move rows between sites. Leave it out.",
        ),
        (
            not c.has_named_clients and (c.unseen == "each" or clients.fixed_unseen),
            "Leaving out named clients needs partition=natural. Set client-column.",
        ),
        (
            c.partition == "dirichlet" and not (c.n and classes),
            "partition='dirichlet' needs classes, and an n above 0. Leave out n or partition.",
        ),
        (
            (
                (c.partition in ("dirichlet-split", "classes") and not classes)
                or (c.is_split and c.dataset == SYNTHETIC)
            ),
            f"partition={c.partition!r} needs data with classes. Leave it out.",
        ),
        (
            not c.has_named_clients and c.noisy_clients and c.K * (c.noisy_clients + 1e-12) < 1,
            f"noisy-clients={c.noisy_clients:g} of K={c.K} clients is less than one client. Raise "
            "one of them.",
        ),
        (
            c.has_fault and any(site.has_policy for site in data.descriptions),
            "fault is for simulations, and these are real sites. Leave it out.",
        ),
        (
            c.population == "test" and c.unseen,
            "population='test' with unseen clients would report the difference between two "
            "splits as a participation gap. Leave one of them out.",
        ),
        (
            c.population == "test" and test_rows < c.K,
            f"population='test' needs a test row for each of K={c.K} clients, and the test split "
            f"has {test_rows}. Leave population out.",
        ),
        (
            c.total_rounds > MOST_ROUNDS,
            f"R={c.R} and passes={c.passes} make too many rounds; the limit is {MOST_ROUNDS:,}. "
            "Lower one of them.",
        ),
        (
            c.schedule == "steps" and c.steps < c.R,
            f"steps={c.steps} cannot be cut into R={c.R} rounds. Raise steps, or lower R.",
        ),
        (
            c.schedule == "steps" and c.passes > 1,
            f"passes={c.passes} needs schedule=shards. Raise steps instead.",
        ),
        (
            c.schedule == "epochs" and c.passes > 1,
            f"passes={c.passes} needs schedule=shards. Raise R instead.",
        ),
        (
            c.per_round > c.K > 0,
            f"per-round={c.per_round} is more than K={c.K}. Lower it.",
        ),
        (
            c.schedule != "epochs" and 0 < c.per_round * c.R < c.K,
            f"With per-round={c.per_round} and R={c.R}, some of K={c.K} clients would never "
            "train. Raise one of them, or set schedule=epochs for rounds in which the drawn "
            "clients train on all their rows.",
        ),
        (
            c.error_tolerance and classes,
            "error-tolerance is for a regression. Leave it out, or set model=linear.",
        ),
        (
            c.target_sensitivity and classes != 2,
            "target-sensitivity needs two classes. Leave it out, or set classes.",
        ),
        (
            c.class_weight != "none" and not (classes and data.reserves),
            "class-weight is for a table with classes. Leave it out.",
        ),
        (
            c.init == "sphere" and c.family.needs_torch,
            "init='sphere' is for the SVM and `linear`. Leave init out for a network.",
        ),
        (
            c.device.startswith("cuda") and c.family.is_light,
            f"device={c.device!r}: model={c.model!r} runs on the CPU. Leave device out.",
        ),
        (
            c.solver == "sgd" and not c.family.has_sgd,
            f"model={c.model!r} is fitted by its own algorithm alone. Leave solver out.",
        ),
        (
            c.n_is_a_budget and c.population == "test",
            f"held-out={c.held_out} certifies on the clients' own rows. Leave population out.",
        ),
        (
            c.holds_out_a_count and int(c.held_out) < c.K,
            f"held-out={c.held_out} is less than a row for each of K={c.K} clients. Raise it, or "
            "give a share below 1.",
        ),
        (
            c.holds_out_a_count and (c.population == "test" or (c.follows_time and c.n)),
            f"held-out={c.held_out} cannot cut the test split, or the latest rows beyond n. Leave "
            "it out.",
        ),
        (
            c.time_column and c.partition == "dirichlet",
            "time-column does not go with partition=dirichlet. Use dirichlet-split.",
        ),
        (
            c.held_out == "checkpoint" and c.follows_time,
            "held-out=checkpoint cannot certify rows that follow time. Leave one of the two out.",
        ),
        (
            c.group_column and c.schedule == "steps",
            "schedule=steps draws single rows, which group-column rules out. Leave schedule out.",
        ),
        (
            c.holds_nothing_out and measures_new_rows,
            f"With model={c.model} and held-out=0, a model is fitted on every row of its clients. "
            "Leave out trials, repeats, baselines, population, time-column, personalise, "
            "target-sensitivity, sites that only evaluate, and unseen clients. A model that "
            "predicts can have unseen=each.",
        ),
        (
            (c.has_named_clients and not c.family.makes_predictions and clients.usual_K(c) > c.K),
            f"model={c.model} fits the rows of every site, and K={c.K} would leave some out. "
            "Leave K out.",
        ),
        (
            c.holds_nothing_out and c.partition == "iid" and data.rows % c.K,
            f"held-out=0 fits on every row, and {data.rows} rows do not make K={c.K} equal "
            "clients. Leave K out, or set partition=unequal.",
        ),
        (
            c.secure_sums and (c.unseen or c.unseen_clients),
            f"{_EVERY_TOTAL} Leave out unseen and unseen-clients; a site that only evaluates has "
            "FEDGEN_ROLE=unseen.",
        ),
        (
            c.secure_sums and not FEWEST_PARTIES <= c.K <= _MOST_PARTIES,
            f"Secure sums need {FEWEST_PARTIES} to {_MOST_PARTIES} clients that train, and "
            f"K={c.K}. Change K or sites.",
        ),
        (
            c.secure_sums and (0 < c.per_round < c.K or leaves_out_some),
            f"{_EVERY_TOTAL} Leave out per-round and K.",
        ),
        (
            c.secure_sums and c.has_named_clients and c.weights == "uniform" and not c.n,
            "With weights=uniform, each site's rows have a weight of their own, and a total of "
            "counts can then be decoded into each site's count. Leave weights out, or to let all "
            "sites count the same, set n.",
        ),
        (
            c.secure_sums and (c.baselines or c.on_missing == "continue"),
            f"{_EVERY_TOTAL} Leave out baselines and on-missing.",
        ),
    ]
