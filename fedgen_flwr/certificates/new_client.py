"""Bounds for a client that never trained, from the unseen clients' risks."""

import math
from dataclasses import replace

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.run import RowSet
from fedgen_flwr import bounds
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.base import Certificate, Granted, Verdicts, Withheld
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.evidence import Evidence
from fedgen_flwr.config.setting import Setting
from strategies.schedule import Plan

QUANTILE = 0.9


class NewClient(Certificate):
    """A new client's expected risk, and the risk that most new clients stay below."""

    def applies(self, setting: Setting, plan: Plan) -> bool:
        return bool(plan.unseen)

    def judge(self, run: Entry) -> Verdicts:
        config, history = run.config, run.setting.history
        count, reason = len(run.plan.unseen), history.spoils_held_out_rows()
        if config.unseen in (0, "each"):
            reason = "the unseen clients were named, not drawn at random"
        if not run.setting.has_independent_clients:
            reason = "one split of all rows made the clients, so they were not drawn independently"
        if reason:
            yield Withheld("new-client-mean, new-client-quantile", reason)
            return
        risks = run.progress.by_client[f"{RowSet.UNSEEN}/risk"][run.loss][-count:]
        about = About(tolerance=config.error_tolerance, larger_than=run.setting.floor)
        yield from new_client_bounds(risks, config.delta, about, history.candidates)


def new_client_bounds(risks: Array, delta: float, about: About, candidates: int = 1) -> Verdicts:
    """Yield both bounds from the risks of clients that were drawn at random."""
    count = len(risks)
    evidence = Evidence("kl", risks.mean(), count, math.log(candidates))
    yield Granted("new-client-mean", evidence, replace(about, quantity="mean"))

    rank = bounds.quantile_rank(count, QUANTILE, delta / candidates)
    if rank.value > count:
        needed = f"it needs {rank.terms['clients needed']:.0f} unseen clients"
        yield Withheld("new-client-quantile", f"{needed}, and there are {count}")
    else:
        evidence = Evidence("fixed", np.sort(risks)[int(rank.value) - 1])
        yield Granted("new-client-quantile", evidence, replace(about, quantity="quantile"))
