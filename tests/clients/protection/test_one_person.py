"""One planted person is in nothing that the server gets, and in no file of a results folder."""

import io
import json
import os
from dataclasses import is_dataclass

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from fedgen_flwr import InputError
from tests.support import HOSPITALS, patients, run
from tests.wards import FOUR, totals_heard

COMBINATIONS = int(os.environ.get("FEDGEN_COMBINATIONS", 12))
SEEDS = [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, COMBINATIONS))]
TEXTS = (b"zebedee", b"bombay", b"987.65", b"41.234")
LOAD, MARKER = 987.654321, 41.234567
"""Nobody else has a load. The marker gives the highest score by far, though the person is well."""


def planted(rng):
    """Return a table, the person's number of rows, and the column that the policy groups by."""
    table = patients((190, 170, 140, 120), seed=rng.integers(1000)).assign(load=np.nan, implant=0)
    table = table.assign(patient_id=table.index, name="name " + table.index.astype(str))
    secrets = {"name": "Zebedee", "pain": "bombay", "load": LOAD, "marker": MARKER, "implant": 1}
    table.loc[at := rng.integers(len(table)), [*secrets, "ill"]] = [*secrets.values(), "no"]
    kind, visits = rng.integers(3), np.ones(len(table), int)
    if kind == 2:
        visits = rng.integers(1, 4, len(table))
    visits[at] = 6 if kind else 1
    table = table.loc[table.index.repeat(visits)].reset_index(drop=True)
    table["age"] += rng.random(len(table)).round(2)
    return table, visits[at], "patient_id" if kind == 2 else ""


def random_keys(rng, seed):
    def pick(*options):
        return options[rng.integers(len(options))]

    models = (
        {"model": "logistic"},
        {"features": 30, "R": 2},
        {"model": "trees", "R": 3},
        {"model": "logistic", "solver": "sgd", "R": 2},
        {"model": "linear", "label_column": "age"},
        {"model": "mlp", "hidden": "8", "device": "cpu", "R": 2},
    )
    keys = models[seed % len(models)] | {"seed": int(rng.integers(1000)), "trials": pick(1, 3)}
    keys |= pick({}, {}, {"held_out": 0.4}, {"n": 60}, {"held_out": "plan"})
    if "label_column" not in keys:
        keys |= pick({}, {}, {"target_sensitivity": 0.9}, {"class_weight": "balanced"})
        keys |= pick({}, {"metrics": "auc,average-precision,membership"})
    return keys


def numbers_in(value):
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, pd.DataFrame):
        value = value.select_dtypes("number").to_numpy(float)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return np.concatenate([[], *map(numbers_in, value)])
    return np.ravel(value) if np.asarray(value).dtype.kind == "f" else np.zeros(0)


def assert_no_value_among(numbers, rows):
    for secret in (LOAD, rows * LOAD, MARKER):
        assert not np.isclose(numbers, secret, rtol=1e-6, atol=0).any()


def assert_the_folder_is_clean(results, rows):
    contents = [path.read_bytes() for path in results.path.rglob("*") if path.is_file()]
    stored = [json.loads((results.path / "summary.json").read_text()), results.model().card]
    for part in results.path.glob("parts/0*"):
        for name, blob in safetensors.numpy.load_file(part).items():
            if name.startswith("table/"):
                stored.append(table := pd.read_parquet(io.BytesIO(blob.tobytes())))
                contents.append(table.to_csv().encode())
    assert [text for text in TEXTS if any(text in content.lower() for content in contents)] == []
    assert_no_value_among(numbers_in(stored), rows)

    if len(results.curves):
        points = results.curves.query("metric.str.startswith('calibration') and weight > 0")
        held = results.clients.groupby("run")["held_out_rows"].sum()
        own = results.clients.set_index(["run", "client"])["held_out_rows"]
        people = [
            p.weight * (own[p.run, p.client] if p.client else held[p.run])
            for p in points.itertuples()
        ]
        assert min(people, default=5) > 4  # the clients' rows weigh only nearly the same


@pytest.mark.parametrize("seed", SEEDS)
def test_no_file_of_a_simulation_holds_the_person(seed):
    rng = np.random.default_rng([34, seed])
    table, rows, _ = planted(rng)
    keys = random_keys(rng, seed) | {"drop_columns": "patient_id", "report": seed % 6 == 3}
    keys.pop("n", None)  # under which a large client's held-out rows weigh less
    assert_the_folder_is_clean(run(dataset=table, **HOSPITALS | keys), rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_that_the_server_gets_holds_the_person(sites, seed):
    rng = np.random.default_rng([35, seed])
    table, rows, group = planted(rng)
    keys = random_keys(rng, seed) | {"drop_columns": "patient_id"}
    if keys.get("model") == "trees":  # whose cells are no secret to a server that may train them
        keys["model"] = "logistic"
    keys["sites"], policy = ",".join(FOUR), {"secure_sums": FOUR}
    try:
        results = sites.hold(table, policy | {"group_column": group}).study(
            **keys, group_column=group
        )
    except InputError as refusal:  # six rows can be enough for a site to notice the identifier
        assert "several rows for one person" in str(refusal)  # noqa: PT017
        sites.hold(table, policy | {"group_column": "patient_id"})
        results = sites.study(**keys, group_column="patient_id")
    assert_the_folder_is_clean(results, rows)
    assert [text for text in TEXTS if text in sites.heard.bytes.lower()] == []
    totals = totals_heard(sites.heard)
    assert_no_value_among(numbers_in([sites.heard.pairs(), totals]), rows)

    for request, total in totals:
        if request.round:
            for run_, sums in zip(request.runs, total, strict=True):
                assert_no_lone_score(sums)
                if request.round == 1 and not run_.task.class_weights:
                    per_site = 1 if run_.by_size else run_.deal.n
                    sent = {name: per_site * own for name, own in sums.get("sent", {}).items()}
                    assert_no_lone_cell(sent, request.setup.schema, rows)
    for _, reply in sites.heard.pairs():
        if hasattr(reply, "plain"):
            assert reply.plain.by_client.keys() == {"job", "rows"}


def assert_no_lone_score(sums):
    for own in sums.values():
        people = own.get("counts", np.zeros(1))
        people = people.reshape(-1, people.shape[-1]).sum(axis=0)
        assert people[people > 0].min(initial=5) > 5 - 1e-6


def assert_no_lone_cell(sent, schema, rows):
    """The first round's sums of squares count the rows that have each input."""
    if "squares" in sent:
        squares = sent["squares"]
    elif "hessian" in sent:
        squares = 4 * sent["hessian"]
    elif "moments" in sent:
        squares = sent["moments"][:, :-1]
    else:
        return
    for column, start in zip(schema.columns, schema.starts, strict=True):
        inputs = range(start, start + column.width)
        if column.categories:
            cells = [*squares[inputs, -1], squares[-1, -1] - squares[inputs, -1].sum()]
            assert all(abs(cell) < 1e-4 or cell > rows + 3 for cell in cells), cells
        elif column.name in ("load", "implant"):
            assert not squares[start].any()


def test_no_file_tells_a_small_sites_one_event():
    table = patients((200, 200, 30))
    table.loc[400:, "ill"] = ["yes"] + ["no"] * 29
    results = run(dataset=table, **HOSPITALS, model="logistic", held_out=0)
    west = results.clients.set_index("client").loc["west"]
    assert west.filter(regex="guess|sensitivity|auc|observed").isna().all()
    assert (
        results.sites.query("client == 'west' and variable == 'outcome = yes'")["value"]
        .isna()
        .all()
    )
    assert "0.0333" not in (results.path / "summary.json").read_text()


def test_effects_store_nothing_of_a_category_that_is_too_rare_to_name():
    table = patients()
    table.loc[7, ["pain", "age"]] = "bombay", 300
    model = run(
        dataset=table, client_column="site", label_column="age", classes="none", model="effects"
    ).model()
    assert np.abs([*model.parameters, *model.card.findings["slopes"]]).max() < 5
