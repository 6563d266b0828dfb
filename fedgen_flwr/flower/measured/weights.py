"""`fedgen evaluate` for a module and its weights, which were trained elsewhere."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from clients.data.read import files, limits, sources
from clients.data.split.pool import Pool
from clients.learners.registry import encoder_of, make_learner
from clients.protocol.arrays import Array
from clients.protocol.data import DataSpec, Scaling
from clients.protocol.errors import InputError, Note, listing, warning
from clients.protocol.labels import fold
from clients.protocol.model import Task, Training
from fedgen_flwr.config.catalogue import KEYS, own_options
from fedgen_flwr.config.specs import data_spec
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.measured.record import Record
from fedgen_flwr.flower.measured.replies import ERROR_RATE, ClientAnswer, Score
from fedgen_flwr.model.plain_weights import flat, read_tensors
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.statistics.constant_guess import risk_of_guessing

_BLOCK_ROWS = 1024
_OTHER_KEYS = ("model", "delta", "name", "output-dir", "device")


def evaluate_weights(weights: Path, data: Path, keys: Keys, watcher: Watcher) -> None:
    """Score every row of every client, unscaled, and write a results folder."""
    if not keys.references("model") or keys.swept:
        raise InputError(
            f"{weights.name} holds plain weights. Name their one module with model=module:factory."
        )
    for key in keys.given:
        if key == "group-column":
            raise InputError("Plain weights are scored row by row. Leave group-column out.")
        if key in KEYS and KEYS[key].group != "Data" and key not in _OTHER_KEYS:
            raise InputError(f"{key} would have no effect, since nothing is trained. Leave it out.")
    given = {"dataset": data.absolute(), "init": weights.absolute(), "delta": keys.first.delta}
    keys = keys.updated(given)
    (config,) = keys.settings()
    spec = data_spec([config])
    dataset = replace(sources.load(spec), vetted=())  # the module was made for the table as it is
    limits.check_inputs(len(dataset.x), dataset.columns)
    pool = Pool(replace(dataset, scaling=Scaling(), test_rows=0), spec.classes)  # reserves no row
    rows, (order, inputs) = pool.rows(pool.schema), _in_the_files_order(pool, spec)
    task = Task(pool.schema.shape, len(pool.schema.classes), integers=spec.inputs == "integers")
    training = Training(
        config.model, device=config.device, trainer="plain", options=own_options(config)
    )
    learner = make_learner(task, training)
    model = flat(read_tensors(weights), learner.layout, weights)[None]
    encode = encoder_of(learner, task)

    def score(index: Array) -> Score:
        blocks = np.split(index, range(_BLOCK_ROWS, len(index), _BLOCK_ROWS))
        losses = [
            learner.score(model, encode(rows.x[b][..., order]), rows.y[b])["risk"] for b in blocks
        ]
        if not np.isfinite(risk := float(np.concatenate(losses, axis=1).mean(dtype=float))):
            raise InputError(
                f"model={config.model!r} predicts NaN for some rows. Check its weights."
            )
        return Score(risk, len(index), ERROR_RATE if task.classes else "loss")

    scores = [ClientAnswer(name or "all", False, score(own)) for name, own in pool.clients.items()]
    guess = _risk_of_guessing([rows.y[own] for own in pool.clients.values()], task.classes)
    record = Record(keys, watcher, "weights", dataset.repeats, guess)
    with record.recording():
        for note in (*dataset.notes, Note(f"The module gets {inputs}, without any scaling.")):
            record.tell(note)
        record.add_round(0, scores, 0)
        if np.mean([client.held.risk for client in scores]) >= guess - 1e-9:
            record.tell(warning(_NO_BETTER))


_NO_BETTER = (
    "the model is no better than always guessing the commonest class. If it was trained on scaled "
    "inputs, let its module do that scaling."
)


def _risk_of_guessing(labels: list[Array], classes: int) -> float:
    """Return the risk of guessing the commonest class. Each client's `labels` count the same."""
    if not classes:
        return np.nan
    shares = [np.bincount(own, minlength=classes) / len(own) for own in labels]
    return risk_of_guessing(np.mean(shares, axis=0))


def _in_the_files_order(pool: Pool, spec: DataSpec) -> tuple[Array | slice, str]:
    """Return how to put a table's inputs, which are read by name, as the file has them."""
    if not (columns := pool.schema.columns):
        return slice(None), "images as [rows, channels, height, width]"
    place = {column.name: at for at, column in enumerate(columns)}
    if (path := Path(spec.dataset)).is_file() and path.suffix.lower() != ".npz":
        headers = files.read_sheet(path, spec).cells.column_names
        place |= {fold(header): at for at, header in enumerate(headers)}
    inputs = [(c.name, word) for c in columns for word in c.categories or ("",)]
    order = np.argsort([place[name] for name, _ in inputs], kind="stable")
    names = [" = ".join(filter(None, inputs[at])) for at in order]
    return order, f"{listing(names, 30)}, in that order and with 0 for a missing value"
