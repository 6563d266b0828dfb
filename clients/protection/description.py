"""What a site says of its data at the start of a study, under its policy."""

import math
from dataclasses import replace

from clients.protection.masks import public_key
from clients.protection.policy import Policy
from clients.protection.site import Site
from clients.protocol.errors import InputError, Note, listing, warning
from clients.protocol.messages import Describe, Description


def as_it_may_leave(reply: Description, request: Describe, site: Site) -> Description:
    """Keep rare classes, small counts and notes that may quote a cell at the site."""
    policy = site.policy
    is_masked = not site.unseen and (request.for_secure_sums or (policy and policy.secure_sums))
    if policy:
        reply = replace(
            _without_rare_classes(reply, request, policy),
            notes=_notes(reply),
            has_policy=True,
            budget=(policy.epsilon, site.records.spent(request.study))
            if policy.has_budget
            else None,
            mask_key=public_key(site),
            secure_sums=() if site.unseen else policy.secure_sums,
        )
    if site.name and is_masked:
        # The server picks the rarer class as the positive one, for which a vote is enough.
        most = max(reply.class_rows, default=0)
        votes = tuple(reply.rows * (rows == most) for rows in reply.class_rows)
        reply = replace(_without_shares(reply), class_rows=votes, mask_key=public_key(site))
    return reply


def _without_rare_classes(reply: Description, request: Describe, policy: Policy) -> Description:
    least, classes, rare = policy.min_count, reply.schema.classes, reply.rare_classes
    rows = dict(zip(classes, reply.class_rows, strict=False))
    if not request.data.names_classes:  # otherwise the names are the server's own
        classes = tuple(name for name in classes if name not in rare)
    if 0 < reply.rows < policy.min_rows or (reply.schema.classes and not classes):
        raise InputError(
            f"The label has too many different values, or its classes too few rows, for min-count="
            f"{least} and min-rows={policy.min_rows}. Check label-column and classes. To predict a "
            "number, set model=linear."
        )
    rounded = tuple(rows.get(name, 0) // least * least for name in classes if rows)
    reply = replace(reply, schema=replace(reply.schema, classes=classes), class_rows=rounded)
    return replace(_without_shares(reply) if rare else reply, rare_classes=())


def _without_shares(reply: Description) -> Description:
    clients = tuple(replace(client, commonest_share=math.nan) for client in reply.clients)
    return replace(reply, clients=clients)


def _notes(reply: Description) -> tuple[Note, ...]:
    inputs = listing((column.name for column in reply.schema.columns if column.width), 20)
    listed = f" Inputs: {inputs}." if inputs else ""
    account = (
        f"Read {reply.rows_read:,} rows under the site's policy.{listed} The full account stays at "
        "the site."
    )
    notes = [Note(account), *(note for note in reply.notes if note.quotes_no_cell)]
    if any(note.level == "warning" and not note.quotes_no_cell for note in reply.notes):
        text = (
            "a warning about the data may quote a cell, so it stays at the site. The site's owner "
            "sees it with `fedgen deploy check` and this study's keys."
        )
        notes.append(warning(text))
    return tuple(notes)
