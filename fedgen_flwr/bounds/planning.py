"""How much data a certificate needs, before any is collected."""

import math
from bisect import bisect_left
from collections.abc import Callable

from scipy import special

from clients.protocol.ranges import Inside, Share
from fedgen_flwr.bounds.base import Bound, formula, require
from fedgen_flwr.bounds.risk import binomial_limit, invert_kl

_MOST = 10**12


def planned_share(rows: int) -> float:
    """Return the share of all rows that `held-out=plan` sets aside.

    It balances the rows lost to training against the bound's 1/√m. The 4 is a rule of thumb, on
    which no certificate's validity rests.
    """
    return min(0.5, 4 / math.cbrt(rows))


def _fewest(suffices: Callable[[int], bool]) -> int:
    count = bisect_left(range(_MOST), True, lo=1, key=suffices)
    require(count < _MOST, "target", "so close to risk", "leave more room above it")
    return count


@formula("rows-needed")
def rows_needed(target: Inside, risk: Share, delta: Inside = 0.05) -> Bound:
    """How many held-out rows certify `target` for a model whose true risk is `risk`.

    That many give the certificate in about half of all samples, and the term 'for 9 in 10 samples'
    is the safer number. 'rows in all' is the total of which `held-out=plan` holds out that many.

    >>> rows_needed(target=0.03, risk=0.0).value
    99.0
    """
    require(risk < target, "risk", risk, f"be below target={target}")

    def rows_for(deviations: float) -> int:
        def suffices(m: int) -> bool:
            errors = min(m * risk + deviations * math.sqrt(m * risk * (1 - risk)), m)
            return bool(binomial_limit(errors, m, delta) <= target)

        return _fewest(suffices)

    rows = rows_for(0)
    in_all = bisect_left(range(10**18), True, lo=1, key=lambda T: T * planned_share(T) >= rows)
    terms: dict[str, float] = {"for 9 in 10 samples": rows_for(special.ndtri(0.9))}
    what = "the held-out rows, of equal weight, that the certificate `holdout` needs"
    return Bound(float(rows), "number", what, terms | {"rows in all": in_all})


@formula("clients-needed")
def clients_needed(target: Inside, risk: Share, delta: Inside = 0.05) -> Bound:
    """How many unseen clients certify `target` for a new client, if their mean risk is `risk`.

    >>> clients_needed(target=0.2, risk=0.1).value
    82.0
    """
    require(risk < target, "risk", risk, f"be below target={target}")
    clients = _fewest(lambda M: bool(invert_kl(risk, math.log(1 / delta) / M) <= target))
    what = "the unseen clients that the certificate `new-client-mean` needs"
    return Bound(float(clients), "number", what, {"empirical": risk})
