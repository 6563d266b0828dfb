"""Who takes part in a study's secure sums."""

from collections.abc import Sequence

from clients.protocol.errors import InputError
from clients.protocol.messages import Setup
from clients.protocol.specs import dealt_names
from fedgen_flwr.config.resolve import Setting
from strategies.data_summary import DataSummary
from strategies.schedule import Plan


def mask_keys(settings: Sequence[Setting], data: DataSummary) -> tuple[tuple[str, str], ...]:
    """Return `Setup.mask_keys`."""
    config = settings[0].config
    if not config.secure_sums:
        return ()
    if data.simulated:
        names = data.clients if config.partition == "natural" else dealt_names(config.K)
        return tuple((name, "") for name in names)
    sites = [site for site in data.descriptions if not site.unseen]
    if lacking := [site.site for site in sites if not site.mask_key]:
        raise InputError(
            f"Some sites require secure sums, and {lacking[0]} does not. Set secure-sums=true."
        )
    return tuple((site.site, site.mask_key) for site in sites)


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
