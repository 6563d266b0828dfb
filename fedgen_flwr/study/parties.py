"""Who takes part in a study's secure sums."""

import json
from collections.abc import Sequence

from clients.protocol.errors import InputError, listing
from clients.protocol.messages import Description, Setup
from clients.protocol.run import dealt_names
from fedgen_flwr.config.setting import Setting
from strategies.data_summary import DataSummary
from strategies.schedule import Plan


def mask_keys(settings: Sequence[Setting], data: DataSummary) -> tuple[tuple[str, str], ...]:
    """Return `Setup.mask_keys`."""
    config = settings[0].config
    if not config.secure_sums:
        return ()
    if data.simulated:
        names = data.clients if config.has_named_clients else dealt_names(config.K)
        return tuple((name, "") for name in names)
    sites = [site for site in data.descriptions if not site.unseen]
    if lacking := [site.site for site in sites if not site.mask_key]:
        raise InputError(
            f"Some sites require secure sums, and {lacking[0]} does not. Set secure-sums=true."
        )
    _require_accepted(sites)
    return tuple((site.site, site.mask_key) for site in sites)


def _require_accepted(sites: Sequence[Description]) -> None:
    """Name the sites whose policies list other sites than those that train."""
    names = sorted(site.site for site in sites)
    lists = {site.site: sorted(site.secure_sums) for site in sites if site.secure_sums}
    if others := {name: own for name, own in lists.items() if own != names}:
        found = "; ".join(f"{name} lists {listing(own, 100)}" for name, own in others.items())
        raise InputError(
            f"The study trains with {listing(names, 100)}, and each policy must list exactly those "
            f"for secure sums, but {found}. To accept the study's, the owner of "
            f"{listing(others, 100)} must change secure-sums to {json.dumps(names)}."
        )


def may_keep_figures_back(setup: Setup, data: DataSummary) -> bool:
    """Whether a small count can hide figures: in a masked total, or at a site without masks."""
    return bool(setup.mask_keys) or any(d.has_policy and d.min_count > 1 for d in data.descriptions)


def require_one_federation(plans: Sequence[Plan]) -> None:
    """Refuse runs that differ in their clients, or in the weights of named ones."""
    federations = {
        (plan.clients, tuple(plan.weights) if plan.run.deal.partition == "natural" else ())
        for plan in plans
    }
    if len(federations) > 1:
        raise InputError(
            "Secure sums need the same clients and weights throughout a study, since two totals "
            "give away their difference. Give K, weights, n and held-out one value each."
        )
