"""What a node finds out before any training: whether runs can work, how well and how fast."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from clients.data.split.dealing import was_redrawn
from clients.hardware import require_room
from clients.learners.base import Learner, honoured_by
from clients.learners.clipping import clipped_sum
from clients.learners.encoders import FourierFeatures, Standardise
from clients.protocol.arrays import Array
from clients.protocol.errors import InputError, Note, warning
from clients.protocol.job import Job, Shard
from clients.protocol.messages import CACHE_SHARE, Inspect, ModelInfo, Speed
from clients.protocol.metric import statistic_of
from clients.protocol.model import PARTS
from clients.protocol.run import Run, dealt_names
from clients.protocol.seeds import Purpose, stream
from clients.protocol.statistic import Sample
from clients.workspace import Workspace

_SAMPLE_ROWS = 200
_TIMED_ROWS = 256


def inspect_runs(workspace: Workspace, request: Inspect) -> tuple[ModelInfo, ...]:
    """Build each run's learner, and refuse now a deal that would fail in a later trial."""
    deal_notes = list(_check_deals(workspace, request))
    infos: dict[object, ModelInfo] = {}
    speeds: dict[object, Speed] = {}
    for run in {(run.training.model, run.training.hidden): run for run in request.runs}.values():
        require_room(run, workspace.site.learner)
    for run in request.runs:
        if run.noise:
            _check_row_gradients(workspace, run)
        if (run.task, run.training) in infos:
            continue
        learner = workspace.learner(run)
        _check_predictions(workspace, run)
        kind = (run.training.model, run.training.batch_size, run.training.features, not run.noise)
        if request.asks == "speed" and kind not in speeds:
            speeds[kind] = _speed_of(workspace, run)
        notes = (*deal_notes, *_kernel_warnings(workspace, run), *learner_notes(learner))
        if not (encoded := workspace.encoded(run)).is_kept:
            notes += (_memory_warning(encoded.bytes_needed),)
        infos[run.task, run.training] = ModelInfo(
            learner.layout,
            learner.device,
            notes,
            speeds.get(kind),
            pretrained=learner.has_pretrained_parts
            or (run.training.draws_start and _is_pretrained(learner)),
            honours=honoured_by(learner),
            scores_margins=learner.scores_margins,
            wants_gram=learner.wants_gram,
            trainer=learner.trainer,
            gives_log_odds=learner.gives_log_odds,
            factory=_importable_name(workspace.site.learner),
            takes_plain_steps=learner.takes_plain_steps,
            family_title=learner.family.title,
            feature_bytes=encoded.bytes_needed,
            sums_size=learner.sums_size or learner.layout.size**2,
            copies_that_fit=learner.copies_that_fit() if request.asks == "speed" else 1,
        )
    return tuple(infos[run.task, run.training] for run in request.runs)


def first_models(workspace: Workspace, request: Inspect) -> Array:
    """Return each run's first model as its learner draws it, [runs, parameters]."""
    models = []
    for run in request.runs:
        learner = workspace.learner(run)
        models.append(
            learner.initial(stream(run.training.seed, Purpose.START, run.trial, run.repeat))
        )
        if np.shape(models[-1]) != (learner.layout.size,):
            raise InputError(
                f"model={run.training.model!r}: `initial` returned shape "
                f"{np.shape(models[-1])}. It must have the layout's size, "
                f"{learner.layout.size}."
            )
    return np.array(models, np.float32)


def learner_notes(learner: Learner) -> tuple[Note, ...]:
    """Return what a learner has to tell since it was last asked."""
    return tuple(note if isinstance(note, Note) else Note(note) for note in learner.take_notes())


def _importable_name(factory: object) -> str:
    module, name = (getattr(factory, part, "") for part in ("__module__", "__qualname__"))
    return f"{module}:{name}" if factory and name.isidentifier() else ""


def _check_deals(workspace: Workspace, request: Inspect) -> Iterator[Note]:
    """Deal every trial's rows now, so that no study fails half-way. Yield what to tell."""
    pool, trials = workspace.pool, range(request.trials)
    for deal, run in {run.deal: run for run in request.runs}.items():
        is_dirichlet = deal.partition == "dirichlet"
        if is_dirichlet or (workspace.setup.known and deal.partition == "iid"):
            for trial in trials:
                workspace.dealt(replace(run, trial=trial)).rows_of(dealt_names(1)[0], deal.n)
        if (
            is_dirichlet
            and pool
            and any(was_redrawn(pool, deal, t, workspace.known) for t in trials)
        ):
            yield Note(
                f"At K={deal.K}, n={deal.n} and alpha={deal.alpha:g}, the clients of some "
                "trials asked for more rows of a class than there are, and were drawn again. "
                "That leaves out the most one-sided federations; a lower K or n avoids it."
            )


def _is_pretrained(learner: Learner) -> bool:
    """Whether two seeds give first models with more in common than constants such as 0 and 1."""
    first, second = (np.ravel(learner.initial(np.random.default_rng(seed))) for seed in (0, 1))
    sizes = [tensor.size for tensor in learner.layout.tensors]
    edges = np.cumsum(sizes or [getattr(learner.layout, part) for part in PARTS])[:-1]
    pairs = zip(np.split(first, edges), np.split(second, edges), strict=True)
    return any(_share_a_history(*pair) for pair in pairs)


def _share_a_history(first: Array, second: Array) -> bool:
    """Whether one tensor under two seeds has more in common than a constant that was typed."""
    same = first == second
    # Whole numbers that the seed draws, such as an order or a mask, often agree by chance. So do a
    # few among millions of single-precision draws, as they do at other places.
    by_chance = 5 + 2 * (first[1:] == second[:-1]).sum()
    if not same.all() and (not (first % 1).any() or same.sum() <= by_chance):
        same[:] = False
    fixed = np.unique(first[same])
    is_typed = len(fixed) <= 1 and all(np.isclose(float(f"{v:.2g}"), v, 1e-6, 0) for v in fixed)
    if not is_typed:
        return True
    # Trained weights with a little seeded noise on them differ everywhere, but stay correlated.
    first, second = first[~same], second[~same]
    if len(first) < 8 or not (np.ptp(first) and np.ptp(second)):
        return False
    fishers_z = np.arctanh(0.999999 * np.corrcoef(first, second)[0, 1])
    return fishers_z > 6 / (len(first) - 3) ** 0.5


def _memory_warning(needed: int) -> Note:
    enough = math.ceil(10 * needed / CACHE_SHARE / 1e9) / 10
    return warning(
        f"the rows' features take {needed / 1e9:.2g} GB, more than the key memory allows, so they "
        f"are computed again whenever they are used. memory={enough:g} would keep them, which is "
        "faster and changes no result."
    )


def _check_predictions(workspace: Workspace, run: Run) -> None:
    """Refuse a user's learner whose `predict` would be misread."""
    if ":" not in run.training.model:
        return
    learner, inputs = workspace.learner(run), workspace.encoded(run)
    rows = workspace.dealt(run).rows
    usable = np.flatnonzero(rows.in_use)
    index = np.resize(usable, 3)
    if run.task.integers:  # the highest token id must be in the vocabulary
        index[0] = usable[rows.x.reshape(len(rows.x), -1).max(axis=1)[usable].argmax()]
    inputs.prepare(index)
    models = np.zeros((1, learner.layout.size), np.float32)
    shape = np.shape(learner.predict(models, inputs.take(index)))
    if shape != (wanted := (1, 3, run.task.classes or 1)):
        raise InputError(
            f"model={run.training.model!r}: `predict` returned shape {shape} for 1 model and 3 "
            f"rows. It must be [models, rows, outputs], here {wanted}."
        )


def _check_row_gradients(workspace: Workspace, run: Run) -> None:
    """Refuse a learner that cannot train privately. It is shown blank rows."""
    learner, rows = workspace.learner(run), workspace.dealt(run).rows
    x = workspace.encoder(run)(np.zeros((2, *rows.x.shape[1:]), rows.x.dtype))
    model = learner.initial(np.random.default_rng(0))
    gradients = learner.row_gradients(model, x, np.zeros(2, rows.y.dtype), 0)
    if (size := sum(a.shape[1] * b.shape[1] for a, b in gradients)) != learner.layout.trained.stop:
        raise InputError(
            f"model={run.training.model!r}: `row_gradients` covers {size} parameters. It must "
            f"cover the {learner.layout.trained.stop} that are trained."
        )


def _kernel_warnings(workspace: Workspace, run: Run) -> Iterator[Note]:
    """Warn of a `gamma` under which typical rows are all alike, or have nothing in common."""
    features, pool, rows = workspace.learner(run).encoder, workspace.pool, workspace.rows
    if not (isinstance(features, FourierFeatures) and pool and rows):
        return
    sample = pool.train[:: math.ceil(len(pool.train) / _SAMPLE_ROWS)]
    x = Standardise(run.task.scaling)(rows.x[sample]).reshape(len(sample), -1).astype(float)
    squares = (x * x).sum(axis=1)
    distances = (squares[:, None] + squares - 2 * x @ x.T)[np.triu_indices(len(x), 1)]
    if not len(distances) or (median := np.median(distances)) < 1e-9:
        return
    kernel = np.exp(-features.gamma * median)
    effect = "memorises rows and barely generalizes" if kernel < 0.5 else "cannot tell rows apart"
    if not 1e-4 < kernel < 0.999:
        yield warning(
            f"gamma={features.gamma:g} makes the kernel degenerate. It is {kernel:.1g} "
            f"between typical rows, so the model {effect}. Try gamma={1 / median:.1g}."
        )


def _speed_of(workspace: Workspace, run: Run) -> Speed:
    """Time a few steps, and the encoding and the scoring of a few rows, for a study's forecast."""
    learner, dealt = workspace.learner(run), workspace.dealt(run)
    rows = dealt.rows
    model = learner.initial(np.random.default_rng(0)).astype(np.float32)
    sample = np.flatnonzero(rows.in_use)[:_TIMED_ROWS]
    encode, raw, y = workspace.encoder(run), rows.x[sample], rows.y[sample]
    x, times_over = encode(raw), rows.usable / dealt.share / len(sample)
    scoring = times_over * _seconds(lambda: learner.score(model[None], x, y))
    statistics = [own for own in map(statistic_of, run.measurements) if own.needs_outputs]
    if statistics:
        # Most of their time is a fixed cost for each client's training rows and held-out rows.
        few_rows = Sample.made_up(workspace.setup.schema, run.task)
        calls = max(2 * run.deal.K, times_over / 4)
        scoring = 2 * scoring + calls * _seconds(lambda: [s.sums(few_rows) for s in statistics])
    encoding = times_over * _seconds(lambda: encode(raw))
    if run.training.solver == "exact":  # its sums take about as long as scoring the rows
        return Speed(rows.usable / dealt.share * run.training.epochs / scoring, encoding, scoring)
    if run.noise:
        x, y = x[: learner.gradient_rows], y[: learner.gradient_rows]
        seconds = _seconds(lambda: clipped_sum(learner.row_gradients(model, x, y, 0), 1.0))
        return Speed(len(y) / seconds, encoding, scoring)
    return Speed(_rows_per_second(workspace, run, model, x, y), encoding, scoring)


def _rows_per_second(workspace: Workspace, run: Run, model: Array, x: Array, y: Array) -> float:
    learner, size = workspace.learner(run), min(run.training.batch_size, 512)
    shard = Shard(np.zeros((size, *x.shape[1:]), x.dtype), np.zeros(size, y.dtype))
    is_slow = learner.device == "cpu" and not learner.scores_stacks
    clients, steps = (1, 2) if is_slow else (min(run.deal.K, 16), 25)
    jobs = [Job(model, shard, 0, size, [np.arange(size)] * steps, lr=run.training.lr)] * clients
    return clients * steps * size / _seconds(lambda: list(learner.train(jobs)))


def _seconds(work: Callable[[], object]) -> float:
    work()  # which warms the device up
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
