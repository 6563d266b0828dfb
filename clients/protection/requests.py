"""The requests that a site's policy forbids. They are refused before anything is loaded."""

import math
import re
from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np

from clients.learners.registry import BUILT_IN, family_of
from clients.protection.policy import UNLESS_REVEALING, Policy
from clients.protection.site import Site
from clients.protection.traits import check_trait
from clients.protocol.accounting import USUAL_DELTA, mu_for
from clients.protocol.data import AT_SITES, NAMED_DATASETS, DataSpec
from clients.protocol.errors import InputError, as_typed, listing
from clients.protocol.labels import fold
from clients.protocol.messages import Describe, Inspect, Request, RoundRequest
from clients.protocol.metric import statistic_of
from clients.protocol.run import Measurement, Run

_MOST_EPSILON = 10
_BUILT_IN_PLUGIN = re.compile(r"(fedgen_flwr\.(?:algorithms|metrics|statistics)\.(\w+)):(\w+)")


def check_request(request: Request, site: Site) -> None:
    """Refuse a request for other files, other code, or sums that are not masked as required."""
    if not (policy := site.policy):
        return
    if isinstance(request, Describe) and request.sites and site.name not in request.sites:
        raise InputError("The study does not name this site, so it takes no part.")
    data = request.data if isinstance(request, Describe) else request.setup.data
    _check_data(data, policy)
    for reference in _references(request):
        _check_plugin(reference, policy)
    if not site.unseen:
        _check_traits(request, policy)
    if not (policy.revealing_models or site.unseen):
        _refuse_revealing_models(request)
        _refuse_weak_noise(request)
    _require_guarded_solvers(request, policy)
    if policy.has_budget and not site.unseen:
        _check_noise(data, _runs(request), policy)
    if isinstance(request, Describe):
        return
    stored_deals = any(record.deal.partition.endswith(".npy") for record in request.setup.known)
    if stored_deals or any(run.deal.partition != "natural" for run in request.runs):
        raise InputError("The policy allows no partition of the site's rows. Leave partition out.")
    if isinstance(request, RoundRequest) and not site.unseen:
        _check_round(request, site, policy)
    if not (policy.several_splits or site.unseen):
        _refuse_several_splits(request, site)


def _check_round(request: RoundRequest, site: Site, policy: Policy) -> None:
    needs_masks = any(family_of(run.training.model).needs_secure_sums for run in _runs(request))
    if needs_masks and not request.masking:
        raise InputError("Under a policy, this model needs secure sums. Leave secure-sums out.")
    if policy.secure_sums:
        _check_masking(request, site.name, policy)
        uses_a_model = any(one.model != "none" for one in _measurements(request))
        if request.round or uses_a_model or request.assignments.trains.any():
            _check_own_part(request, site)


def _check_traits(request: Request, policy: Policy) -> None:
    if isinstance(request, Describe):
        is_masked = request.for_secure_sums or bool(policy.secure_sums)
    else:
        is_masked = isinstance(request, Inspect) or bool(request.masking)
    for one in _measurements(request):
        check_trait(one.name, statistic_of(one).reveals, policy, is_masked=is_masked)


def _check_data(data: DataSpec, policy: Policy) -> None:
    if data.dataset not in (AT_SITES, *NAMED_DATASETS) or data.data_dir or data.subset:
        raise InputError(
            "The policy allows no other file or sheet than the site's own. Leave out dataset, "
            "data-dir and subset."
        )
    if policy.group_column and fold(data.group_column) != fold(policy.group_column):
        raise InputError(
            "The policy keeps each patient's rows together. Set "
            f"{as_typed('group-column', policy.group_column)}."
        )
    if data.header not in ("auto", False) and policy.columns == "all":
        raise InputError(
            "header=true could send a patient's row as the columns' names. Leave it out, or have "
            "the site list its columns in its policy."
        )


def _check_noise(data: DataSpec, runs: list[Run], policy: Policy) -> None:
    has_other_uses = any(run.personaliser for run in runs)
    is_noisy = data.is_private and all(run.noise for run in runs)
    if not is_noisy or has_other_uses:
        raise InputError(
            f"The policy allows only private training, up to epsilon={policy.epsilon:g} over all "
            "studies. Set epsilon, and do not sweep it with inf."
        )
    if fold(data.group_column) != fold(policy.group_column):
        raise InputError(
            "The policy's budget is for single rows, and this study groups them. Have the site's "
            "owner name group-column in the policy. If every row is a separate case, leave "
            "group-column out and set independent-rows=true."
        )


def _refuse_revealing_models(request: Request) -> None:
    models = [run.training.model for run in _runs(request) if not run.noise]
    if isinstance(request, Describe) and not request.data.is_private:
        models = list(request.models)
    for model in models:
        if family_of(model).reveals_rows:
            raise InputError(
                f"From the updates of model={model}, even from all sites' total, the server could "
                "rebuild single patients' rows. Use logistic, linear or effects, or set epsilon. "
                + UNLESS_REVEALING
            )
    for run in (run for run in _runs(request) if not run.noise):
        if run.training.solver != "exact":
            raise InputError(
                "SGD sums a few rows at a time and has no cell rule, so its updates could give "
                "single patients away. Set solver=exact and leave out the keys that only SGD has, "
                f"or set epsilon. {UNLESS_REVEALING}"
            )
        if run.task.class_weights:
            raise InputError(
                "Sums that weigh the rare class far more could give its patients away. Leave out "
                f"class-weight; target-sensitivity moves the threshold too. {UNLESS_REVEALING}"
            )


def _require_guarded_solvers(request: Request, policy: Policy) -> None:
    """Refuse a model's usual exact solver, if it has another that keeps to the cell rule."""
    if policy.min_count == 1 or not isinstance(request, RoundRequest):
        return
    for run in _runs(request):
        guarded = family_of(run.training.model).guarded_algorithm
        reference = run.algorithm.reference if run.algorithm else ""
        if guarded and run.training.solver == "exact" and f".{guarded}:" not in reference:
            raise InputError("This solver breaks the cell rule. Upgrade FedGen on the server.")


def _refuse_weak_noise(request: Request) -> None:
    """Go by the ε that a study states at its start, and later by the noise that it asks for."""
    is_weak = isinstance(request, Describe) and request.epsilon > _MOST_EPSILON
    if isinstance(request, RoundRequest):
        is_weak = _largest_mu(request) > mu_for(_MOST_EPSILON, USUAL_DELTA) * (1 + 1e-9)
    if is_weak:
        raise InputError(
            f"With an epsilon above {_MOST_EPSILON}, the noise is too weak to hide single patients "
            f"in the updates. Set a lower one. {UNLESS_REVEALING}"
        )


def _largest_mu(request: RoundRequest) -> float:
    """Return the largest μ that a private run in this request has at this site."""
    training, largest = request.assignments.take(request.assignments.trains), 0.0
    for number, shards in zip(training.run, training.shards, strict=True):
        run = request.runs[number]
        if run.noise:
            # Without masks a site may sit rounds out, so only this pass is certain.
            passes = max(1, run.rounds // shards) if request.masking else 1
            largest = max(largest, math.sqrt(run.training.epochs * passes) / run.noise.multiplier)
    return largest


def _refuse_several_splits(request: Inspect | RoundRequest, site: Site) -> None:
    """Hold a study to one choice of the rows that train and the rows that are scored."""
    if isinstance(request, Inspect):  # which comes before any training, but does not know n
        are_several = request.trials > 1 or len({run.deal for run in request.runs}) > 1
    else:
        entry = f"split in {request.setup.study}"
        are_several = any(site.records.first(entry, one) != one for one in _splits(request))
    if are_several:
        raise InputError(
            "Totals over two splits of the same rows can differ by one patient, and so give that "
            "patient away. Set trials=1, which has intervals too; give seed, n and held-out one "
            "value each; and use no earlier study's name. Or each site's owner can accept that, "
            "with several-splits = true in the policy."
        )


def _splits(request: RoundRequest) -> set[str]:
    """Return a text for each way in which a request deals this site's rows."""
    runs, clients = request.runs, request.assignments
    sizes = zip(clients.run, clients.rows.tolist(), strict=True)
    return {repr((runs[at].deal, runs[at].trial, n)) for at, n in sizes if n}


def _runs(request: Request) -> list[Run]:
    """Return a request's runs that have a model."""
    return [] if isinstance(request, Describe) else [r for r in request.runs if r.training.model]


def _measurements(request: Request) -> set[Measurement]:
    if isinstance(request, Describe):
        return set(request.measurements)
    return {one for run in request.runs for one in run.measurements}


def _references(request: Request) -> Iterator[str]:
    """Yield all that a request can make a node import."""
    if isinstance(request, Describe):
        yield from request.models
    yield from (one.statistic.reference for one in _measurements(request))
    for run in _runs(request):
        yield from filter(None, (run.training.model, run.training.local))
        plugins = (run.algorithm, run.personaliser, run.fault)
        yield from (plugin.reference for plugin in plugins if plugin)


def _check_plugin(reference: str, policy: Policy) -> None:
    if reference in BUILT_IN or reference in policy.plug_ins:
        return
    # A built-in plug-in is the class that is named like its file, and nothing else in there.
    found = _BUILT_IN_PLUGIN.fullmatch(reference)
    if found and found[3].lower() == found[2].replace("_", "") and find_spec(found[1]):
        return
    if ":" not in reference or (found and not find_spec(found[1])):
        raise InputError(f"This site's FedGen does not have {reference!r}. Upgrade it at the site.")
    raise InputError(
        f"The policy does not list the plug-in {reference!r}. The site's owner can put its module "
        "into the site's folder, and add that name to plug-ins."
    )


def _check_masking(request: RoundRequest, name: str, policy: Policy) -> None:
    required = sorted(set(policy.secure_sums))
    if request.masking is None:
        raise InputError(
            f"The policy requires secure sums among {listing(required)}. Leave secure-sums out."
        )
    if [party for party, _ in request.setup.mask_keys] != required or name not in required:
        raise InputError(
            f"The policy requires secure sums among exactly {listing(required)}. Train with those "
            "sites, or have every site change secure-sums in its policy."
        )


def _check_own_part(request: RoundRequest, site: Site) -> None:
    """Two totals give away their difference, so a site is in every one, with the same weight."""
    given, runs = request.assignments, request.runs
    trains = [request.round <= run.rounds for run in runs]
    takes_part = (
        np.array_equal(given.run, np.arange(len(runs)))
        and (np.array_equal(given.trains, trains) or not given.trains.any())
        and all(run.pools_rows for run in runs)
        and np.array_equal(given.weight, np.where([run.by_size for run in runs], given.rows, 1))
        and (given.rows > 0).all()
        and (request.round == 1 or (given.seen > 0).all())
    )
    if not takes_part:
        raise InputError("The policy requires that this site counts in every total.")
    for weight in map(str, np.unique(given.weight)):
        if site.records.first(f"weight in {request.setup.study}", weight) != weight:
            raise InputError(
                "The policy requires that this site has the same weight throughout a study. Start "
                "a new study for the other weights."
            )
