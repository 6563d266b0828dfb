"""A node: requests in, replies out. It knows nothing of Flower."""

import threading
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256

from clients.data.caches import Cache
from clients.data.cell_rule import rare_classes, unlisted_classes
from clients.data.dataset import Dataset, Labels
from clients.data.read.vetting import unvetted, vetting_notes
from clients.hardware import GPU_NEEDS, has_gpu_device
from clients.inspection import first_models, inspect_runs, learner_notes
from clients.learners.registry import family_of, takes_task
from clients.protection.site import Site
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.data import SYNTHETIC, DataSpec, Scaling, Schema
from clients.protocol.errors import InputError, ReadingError, RunError, as_typed, listing, warning
from clients.protocol.labels import is_usual_answer, refuse_mixed_spellings
from clients.protocol.messages import (
    Describe,
    Description,
    Reply,
    Request,
    RoundRequest,
    Setup,
)
from clients.protocol.run import dealt_names
from clients.round import play_round
from clients.workspace import Workspace, pool_at

_MOST_WORKSPACES = 4
_FEW_CLASSES = 10
_INSPECTED_CLIENTS = 100
_workspaces: Cache[Workspace] = Cache(lambda _: 1)
_lock = threading.Lock()


class Node:
    """Answers requests from the data that `read` returns. `release.py` decides what leaves."""

    def __init__(self, site: Site, read: Callable[[DataSpec], Dataset]) -> None:
        self.site, self._read = site, read

    def answer(self, request: Request) -> object:
        """Return the reply to a request."""
        if isinstance(request, Describe):
            return self._describe(request)
        workspace = self._workspace(request.setup)
        if isinstance(request, RoundRequest):
            return self._round(workspace.hosting(request.runs, request.names), request)
        count = min(_INSPECTED_CLIENTS, *(run.deal.K for run in request.runs))
        workspace = workspace.hosting(request.runs, dealt_names(count))
        if request.asks == "first models":
            return first_models(workspace, request)
        return inspect_runs(workspace, request)

    def _dataset(self, data: DataSpec) -> Dataset | None:
        if data.dataset == SYNTHETIC and not self.site.name:
            return None
        dataset = self._read(data)
        if self.site.policy:  # a hash of the rows would confirm a guess at them
            return replace(dataset, fingerprint=self.site.records.alias(dataset.fingerprint))
        return dataset

    def _workspace(self, setup: Setup) -> Workspace:
        """A site looks at its file for every message. A simulation's may be a million images."""
        with _lock:
            own = self._unchanged_dataset(setup) if self.site.name else None
            return _workspaces.get(
                (self.site, own and own.fingerprint, setup),
                lambda: Workspace(self.site, own or self._unchanged_dataset(setup), setup),
                _MOST_WORKSPACES,
            )

    def _unchanged_dataset(self, setup: Setup) -> Dataset | None:
        dataset = self._dataset(setup.data)
        if dataset and dataset.fingerprint not in setup.fingerprints:
            raise RunError(
                "The data have changed since the study began, or a site has lost its records. "
                "Put them back, or start a new study."
            )
        return dataset

    def _describe(self, request: Describe) -> Description:
        data, site, dataset = request.data, self.site, self._dataset(request.data)
        if data.group_column and not (dataset and dataset.groups):
            raise InputError("group-column is for tables. Leave it out.")
        mark = sha256(site.records.noise_secret()).hexdigest()[:16] if data.is_private else ""
        if dataset is None:
            return Description(
                "", site.nodes, Schema((), ()), Scaling(), (), 0, 0, SYNTHETIC, noise_mark=mark
            )
        data = site.policy.applied_to(data, site.name) if site.policy else data
        if dataset.label_fault and data.classes == "all":
            raise ReadingError(dataset.label_fault)
        may_list_all = dataset.vetted and not data.min_count
        if may_list_all and (request.has_weights or self._has_fixed_inputs(request.models)):
            dataset = unvetted(dataset)
        pool = pool_at(site, dataset, data)
        classes = pool.schema.classes
        are_few = not data.names_classes and len(classes) <= _FEW_CLASSES
        if are_few and not site.policy:  # which names no rare class
            refuse_mixed_spellings(pool.labels_by_client())
        if not data.names_classes and dataset.columns and not site.policy:
            _refuse_rare_classes(dataset)
        counted = range(len(classes)) if len(classes) <= 2 and not data.names_classes else ()
        predicts = all(family_of(model).makes_predictions for model in request.models)
        return Description(
            site=site.name,
            nodes=site.nodes,
            schema=pool.schema,
            scaling=dataset.scaling,
            clients=pool.client_infos,
            rows=len(pool.train),
            test_rows=len(pool.test),
            fingerprint=dataset.fingerprint,
            notes=(*dataset.notes, *vetting_notes(dataset, data.min_count, fills_gaps=predicts)),
            reserves=dataset.reserves,
            unseen=site.unseen,
            min_rows=site.min_rows,
            class_rows=tuple(int((pool.y == label).sum()) for label in counted),
            repeats=dataset.repeats,
            rows_read=len(dataset.x),
            grouped_rows=len(dataset.groups.names if dataset.groups else dataset.x),
            rarest_class_rows=0 if site.name else pool.rarest_class_rows(),
            noise_mark=mark,
            missing_codes=dataset.missing_codes,
            min_count=data.min_count,
            rare_classes=unlisted_classes(dataset, data.min_count) if site.policy else (),
        )

    def _has_fixed_inputs(self, models: tuple[str, ...]) -> bool:
        """Whether some model is built without a look at the task, for the table as it is."""
        return any(not takes_task(model, self.site.learner) for model in models)

    def _round(self, workspace: Workspace, request: RoundRequest) -> Reply:
        if self.site.unseen and request.assignments.rows.any():
            raise InputError("This site only evaluates (role='unseen'), and was asked to train.")
        reply = play_round(workspace, request)
        if not request.round:
            return reply
        learner = workspace.learner(request.runs[0])
        reply.notes += learner_notes(learner)
        could_use_one = learner.layout.tensors and request.runs[0].training.device == "auto"
        if self.site.name and could_use_one and learner.device == "cpu" and has_gpu_device():
            text = "has a GPU that PyTorch cannot use, and trains on the CPU."
            reply.notes += (warning(f"site {self.site.name} {text} {GPU_NEEDS}"),)
        return reply


def _refuse_rare_classes(dataset: Dataset) -> None:
    """A class's name is in the results, and a model's weights for it describe its rows."""
    rare = [name for name in rare_classes(dataset, FEWEST_PEOPLE) if not is_usual_answer(name)]
    if rare and isinstance(dataset.y, Labels):
        raise InputError(
            f"Fewer than {FEWEST_PEOPLE} people have the label {listing(rare)}, and the results "
            "would name it. List the classes to use in the key classes, with or without it, as in "
            f"{as_typed('classes', ','.join(dataset.y.names[:30]))}."
        )
