"""Made-up patients with planted secrets, a server that keeps all it gets, and what it can do."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import tomli_w
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects

from clients.protocol import wire
from strategies import secure_sums

SITES = ("north", "south", "west")
FOUR = ("east", *SITES)
AT_SITES = {"sites": ",".join(SITES), "label_column": "ill", "report": False}
SAFE = {
    "columns": "all",
    "group-column": "",
    "plug-ins": [],
    "min-rows": 10,
    "min-count": 5,
    "revealing-models": True,
    "several-splits": True,
    "secure-sums": SITES,
    "epsilon": float("inf"),
}
"""The default policy, except that it admits every model, and several trials."""
DEFAULT = {"revealing_models": False, "several_splits": False}
"""The changes that make it the default policy."""
OPEN = {"min_count": 1, "secure_sums": [], "plug_ins": ["examples.scaffold:Scaffold"]}
"""The changes with which a policy holds nothing back."""
ALONE = {"age": 47, "pressure": 163, "cholesterol": 301, "ill": "yes"}
"""The patient at north who is alone in a cell."""
CELLS = {
    "a category": ("blood", "rare", "blood=rare"),
    "a missing value": ("smoker", None, "smoker is missing"),
    "a single 1": ("implant", 1, "implant"),
}


def write_policy(path, **changed):
    path.write_text(tomli_w.dumps(SAFE | {k.replace("_", "-"): v for k, v in changed.items()}))


def with_one_alone(cell=None, rows=200):
    """Return three sites' patients. Elsewhere the cell is common, so that it is an input."""
    rng, total = np.random.default_rng(0), 3 * rows
    table = pd.DataFrame(
        {
            "site": np.repeat(SITES, rows),
            "age": rng.integers(30, 80, total),
            "pressure": rng.integers(100, 180, total),
            "cholesterol": rng.integers(150, 320, total),
            "blood": rng.choice(["a", "a", "b"], total).astype(object),
            "smoker": rng.choice(["no", "no", "yes"], total).astype(object),
            "implant": 0,
        }
    )
    table["ill"] = np.where(table["age"] + rng.normal(0, 10, total) > 55, "yes", "no")
    for at, (column, value, _) in enumerate(CELLS.values()):
        table.loc[rows + 20 * at : rows + 20 * at + 19, column] = value
    table.loc[3, [*ALONE, "blood", "smoker"]] = [*ALONE.values(), "a", "no"]
    if cell:
        table.loc[3, CELLS[cell][0]] = CELLS[cell][1]
    return table


def with_names_and_notes(visits):
    """Return patients with several visits each, and the texts that must stay at their sites."""
    table = with_one_alone(rows=180)
    patient = table.index // visits
    table["name"], table["code"] = (
        f"{word}-" + patient.astype(str) for word in ("zebedee", "qxrecord")
    )
    table["note"] = pd.Series("confidential " + table.index.astype(str)).where(table.index % 6 == 0)
    return table, ("zebedee", "qxrecord", "confidential")


def recover(inputs, mean, deviation, gradient, hessian, name):
    """Read a patient off Newton's first sums, if the input `name` is 1 for that patient alone."""
    at = inputs.index(name)
    picks = np.zeros(len(gradient))
    picks[at], picks[-1] = deviation[at], mean[at]  # undoes the scaling of that input
    if (share := picks @ hessian @ picks) < 1e-6:
        return None
    row = (hessian @ picks / share)[:-1] * deviation + mean
    found = {column: round(row[inputs.index(column)]) for column in list(ALONE)[:-1]}
    return found | {"ill": "yes" if gradient @ picks < 0 else "no"}


def input_names(columns):
    names = []
    for column in columns:
        names += [f"{column.name}={category}" for category in column.categories] or [column.name]
        names += [f"{column.name} is missing"] * column.marks_gaps
    return names


def totals_heard(heard):
    """Return each exchange under masks: one of its requests, and all sites' total."""
    exchanges = {}
    for request, reply in heard.pairs():
        if masking := getattr(request, "masking", None):
            exchanges.setdefault(masking.identifier, []).append((request, reply))
    return [(own[0][0], secure_sums.total([r for _, r in own])) for own in exchanges.values()]


def first_sums_of_north(heard):
    """Return what `recover` needs, from the first round's request and reply."""
    request, reply = next(
        pair
        for pair in heard.pairs()
        if getattr(pair[0], "round", 0) and pair[0].names[pair[0].assignments.client[0]] == "north"
    )
    scaling, sent = request.runs[0].task.scaling, reply.sums[0]["sent"]
    inputs = input_names(request.setup.schema.columns)
    return (
        inputs,
        *map(np.array, (scaling.mean, scaling.deviation)),
        sent["gradient"],
        sent["hessian"] if "hessian" in sent else sent["squares"] / 4,
    )


def totals_by_round(heard):
    """Return each round's mean model and mean sums, of one run, from plain or masked replies."""
    rounds = {}
    for request, reply in heard.pairs():
        if hasattr(request, "assignments") and request.assignments.trains.any():
            rounds.setdefault(request.round, {})[request.names] = request, reply
    totals = []
    for _, pairs in sorted(rounds.items()):
        requests, replies = zip(*pairs.values(), strict=True)
        if requests[0].masking:
            by_site = secure_sums.total(replies)
        else:
            by_site = [reply.sums[0] for reply in replies]
        parts = [
            [sums["model"]["sum"], *(sent for _, sent in sorted(sums.get("sent", {}).items()))]
            for sums in by_site
        ]
        weight = sum(request.assignments.weight[0] for request in requests)
        totals.append(sum(np.concatenate([*map(np.ravel, part)]) for part in parts) / weight)
    return np.array(totals)


@dataclass
class Heard:
    """All that a server has received, as bytes and as the contents of requests and replies."""

    bytes: bytes = b""
    contents: list = field(default_factory=list)
    error: str = ""
    folder: object = None

    def pairs(self):
        answered = (pair for pair in self.contents if "failure" not in pair[1]["fedgen"])
        return [tuple(map(wire.from_content, pair)) for pair in answered]


class Overhearing:
    """Stands around any grid, and keeps what comes back through it."""

    def __init__(self, grid):
        self._grid, self._asked, self.heard = grid, {}, Heard()

    def __getattr__(self, name):
        return getattr(self._grid, name)

    def push_messages(self, messages):
        contents = [message.content for message in messages]
        ids = list(self._grid.push_messages(messages))
        self._asked.update(zip(ids, contents, strict=True))
        return ids

    def pull_messages(self, ids):
        replies = list(self._grid.pull_messages(ids))
        for reply in replies:
            self.heard.bytes += b"".join(
                o.deflate() for o in get_all_nested_objects(reply).values()
            )
            if reply.has_content():
                asked = self._asked[reply.metadata.reply_to_message_id]
                self.heard.contents.append((asked, reply.content))
        return replies
