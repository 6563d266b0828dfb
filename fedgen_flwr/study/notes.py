"""What a user is told before the training starts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from clients.hardware import gpu_count
from clients.protection.policy import TWO_SITES
from clients.protocol.data import Scaling
from clients.protocol.errors import Note, as_typed, listing, warning
from clients.protocol.plugins import OBJECT
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.config.catalogue import KEYS
from fedgen_flwr.config.keys import Config
from fedgen_flwr.results.summary import duration
from fedgen_flwr.study import small_cells
from fedgen_flwr.study.parties import may_keep_figures_back
from fedgen_flwr.study.planner import Planner
from fedgen_flwr.study.stacking import expected_seconds, inseparable, run_bytes


def opening_notes(planner: Planner, pending: Sequence[Entry]) -> Iterator[Note]:
    """Yield what was read, what may go wrong, and how long the `pending` runs will take."""
    data, configs = planner.data, [setting.config for setting in planner.settings]
    for node in data.descriptions:
        for note in node.notes:
            yield replace(note, text=f"{node.site}: {note.text}") if node.site else note
    yield from planner.implied.notes
    yield from _on_protection(planner)
    yield from _inputs_that_init_lacks(planner)
    yield from _shared_by_the_sweep(planner)
    if any(config.has_named_clients for config in configs):
        yield from planner.membership.notes()
    fitted = [setting for setting in planner.settings if setting.has_fitted_rounds]
    for R in sorted({setting.config.R for setting in fitted if setting.has_cell_rule}):
        does = "sums all rows at once" if R == 1 else "sends a Hessian in its first round only"
        yield Note(f"R is {R}, since under min-count the exact solver {does}.")
    if lowered := [setting.config.R for setting in fitted if not setting.has_cell_rule]:
        yield Note(
            f"R is {min(lowered)}, as the smallest client has too few rows for more shards. For "
            "more rounds on the same rows, set passes."
        )
    if data.reserves and not configs[0].holds_nothing_out:
        units = "groups" if configs[0].group_column else "rows"
        aim = "for bins or class weights" if configs[0].dictionary else "to scale the columns"
        yield Note(
            f"A tenth of each client's {units} (at most 1,000, and of a small client up to a "
            f"quarter) is set aside {aim}, and counts in no figure."
        )
    infos = [setting.model for setting in planner.settings]
    if data.simulated and all(i.device == "cpu" for i in infos):
        yield from idle_gpu_warning(configs)
    yield from (note for info in infos for note in info.notes)
    yield from _on_plugins(planner)
    yield from _on_objects(planner)

    largest = max((sum(map(run_bytes, runs)) for runs in inseparable(pending)), default=0) / 1e9
    if largest > max(configs[0].memory, 1):
        what = "the candidates of one pick" if planner.tuned else "one run alone"
        yield warning(
            f"{what} may take {largest:.2g} GB with the clients' models and states, more than the "
            "key memory allows. If the machine runs out, lower K."
        )
    if seconds := expected_seconds(pending):
        yield Note(
            f"Training and scoring will take about {duration(seconds)} on one node.", "progress"
        )


def _on_protection(planner: Planner) -> Iterator[Note]:
    data = planner.data
    if parties := [party for party, _ in planner.setup.mask_keys]:
        text = f"Secure sums: {listing(parties)} mask their sums, and only totals are read."
        if data.simulated:
            yield Note(f"{text} In a simulation the masks' keys are no secret.")
        else:
            yield Note(f"{text} Each site finds its own figures in `fedgen deploy log`.")
        if len(parties) == 2:
            yield Note(TWO_SITES)
    plans = [entry.plan for entry in planner.entries if not entry.extra]
    is_unmasked = not parties and may_keep_figures_back(planner.setup, data)
    if is_unmasked and data.schema.classes and any(plan.evaluate_at for plan in plans):
        yield Note(
            "Without secure sums, a site raises its count of errors if fewer than min-count people "
            "are wrong, or right. So a learning curve's errors may be too high."
        )
    yield from small_cells.notes_on(plans, data.schema, data.min_count)
    if coarse := sorted(planner.tasks.coarse):
        yield Note(
            "Among the rows reserved for scaling, too few people have a value of their own for "
            f"{listing(coarse, 20)}. Each is scaled by its order of magnitude alone, and a gap "
            "in it counts as 0. The key dictionary can give its usual range."
        )


def _on_plugins(planner: Planner) -> Iterator[Note]:
    for name, plugin in planner.keys.offered.items():
        if name in KEYS:
            yield warning(
                f"the field {name!r} of {plugin} keeps its default, because {name} is one of "
                "FedGen's own keys. To set it with a key, rename the field."
            )
    for setting in planner.settings:
        if setting.algorithm.assumes_plain_steps and not setting.model.takes_plain_steps:
            key = "local" if setting.config.optimizer == "sgd" else "optimizer"
            yield warning(
                f"strategy={setting.config.strategy} assumes plain SGD steps, and "
                f"{key}={setting.config[key]} has another optimizer. Its "
                "corrections are then wrongly scaled, and the model may be far worse than under "
                "fedavg. Leave one of the two keys out."
            )


def _on_objects(planner: Planner) -> Iterator[Note]:
    for entry in (entry for entry in planner.entries if entry.config.model.startswith(OBJECT)):
        model, task = entry.config.model, entry.plan.run.task
        if entry.setting.history.unknown:
            yield Note(
                f"model={model} brings weights, so it counts as pretrained. For a certificate, "
                "give a function that builds it, or if those weights never saw these rows, set "
                "independent-init=true."
            )
        if entry.setting.history.pretrained and task.scaling != Scaling():
            schema = planner.data.schema
            order = f", in the order {listing(schema.input_names, 6)}" if schema.columns else ""
            yield Note(
                f"model={model} gets its inputs standardised{order}. If its weights were trained "
                "on other values, give those as a TensorDataset."
            )


def _inputs_that_init_lacks(planner: Planner) -> Iterator[Note]:
    known = {column.name: column.categories for column in planner.data.schema.columns}
    lacking = {
        f"{column.name} = {category}"
        for node in planner.data.descriptions
        for column in node.schema.columns
        for category in column.categories
        if category not in known[column.name]
    }
    if lacking:
        yield warning(
            f"the first model has no input for {listing(sorted(lacking))}, so such rows count as "
            "having none of its categories. Leave init out to give them one."
        )


def _shared_by_the_sweep(planner: Planner) -> Iterator[Note]:
    """Say where a setting differs from what it would be alone, so that like is compared."""
    for key in sorted({key for setting in planner.settings for key in setting.set_by_sweep}):
        value = next(s.config[key] for s in planner.settings if key in s.set_by_sweep)
        yield Note(
            f"Some settings of this sweep need {key}={value}, so the others have it too. To get "
            f"the figures of one of those by itself, add {as_typed(key, value)}."
        )


def idle_gpu_warning(configs: Sequence[Config]) -> list[Note]:
    """Return a warning, for a study that trains on the CPU, if this machine has a GPU for it."""
    if not (any(config.may_use_gpu for config in configs) and (count := gpu_count())):
        return []
    config = f"num-supernodes={count} client-resources-num-gpus=1"
    advice = f'and under `flwr run` add --federation-config "{config}"'
    return [warning(f"{count} GPU(s) stand unused. Check that PyTorch is a CUDA build, {advice}.")]
