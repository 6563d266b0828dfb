"""The policy that a site starts with."""

import json
from collections.abc import Sequence

from clients.protection.policy import FEWEST_PARTIES, TWO_SITES
from clients.protocol.errors import InputError

POLICY_FILE = "policy.toml"
_TEMPLATE = """\
# What may leave this site. Only the site's owner edits this file, and no study can loosen it.
# An edit holds from the next request. docs/protection.md says what each entry protects against.

# The columns that may be read, with the label: for example ["age", "smoker", "disease"].
# With "all", a study can use any column of the file, so it is safer to list them.
columns = {columns}

# If a patient can have several rows: the column that tells patients apart, such as "patient_id".
# The two limits below then count patients. With "" they count rows.
group-column = {group}

# Without group-column, the site refuses a file in which a column looks like a repeated patient
# number. If every row is a separate person all the same, say so here.
independent-rows = false

# Code beside FedGen's own that a study may use, each as "module:factory". Put the module into this
# folder after you have read it: it can do whatever it likes with the data.
plug-ins = []

# The fewest that are trained on or scored together.
min-rows = 10

# The fewest that a name, a count or a sum may be about.
min-count = 5

# From the updates of an SVM, a network or trees, a server can rebuild single patients' rows, even
# under secure sums. With false, the site fits only exact regressions, or trains with epsilon.
revealing-models = false

# Totals over two splits of the same rows can differ by one patient, who is then given away. With
# false, a study has one trial, and one value each of seed, n and held-out.
several-splits = false

# The sites that mask their sums together, so that the server reads only their total. All of them
# then train in every study. With [], the server sees this site's own sums.
{remark}secure-sums = {parties}

# The most that differential privacy may spend here, over all studies together. With a number, the
# site trains only with noise, and stops when that is used up. With inf, it needs no noise.
epsilon = inf

# The site keeps to the other sites' keys as it first meets them. To fix one beforehand, or to
# accept a new one, add a line such as: fingerprints.south = "1a2b 3c4d ..."
"""


def first_policy(sites: Sequence[str], columns: Sequence[str], group_column: str) -> bytes:
    """Return policy.toml for a site among these. `columns` may be the one word 'all'."""
    if not columns:
        raise InputError(
            "Say which columns may be read, with the label: --columns age,smoker,disease, or "
            "--dictionary FILE. For images, or to allow every column, give --columns all."
        )
    text = _TEMPLATE.format(
        columns=json.dumps("all" if list(columns) == ["all"] else columns, ensure_ascii=False),
        group=json.dumps(group_column, ensure_ascii=False),
        remark=f"# {TWO_SITES}\n" if len(sites) == 2 else "",
        parties=json.dumps(sites if len(sites) >= FEWEST_PARTIES else []),
    )
    return text.encode()
