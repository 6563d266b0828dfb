"""Telling copied rows and repeated identifiers from what independent rows also show."""

import numpy as np
import pandas as pd
import pytest

from clients.data.read.columns import to_dataset
from clients.data.read.copies import copied_rows
from clients.data.read.sheets import frame_sheet
from clients.protocol.data import DataSpec, Repeats


def repeats(table, **keys):
    return to_dataset([frame_sheet(table, "rows")], DataSpec(**keys)).repeats


def honest(kind, rng, rows):
    """Independent rows of few values, of which many are equal."""
    ill = rng.random((rows, 1)) < 0.3
    level = rng.integers(40, size=(rows, 1))
    x = {
        "coins": rng.random((rows, 4)) < 0.5,
        "symptoms that go together": ill ^ (rng.random((rows, 12)) < 0.03),
        "rare symptoms": rng.random((rows, 40)) < 0.02,
        "one column for each level": np.hstack([level == np.arange(40), ill]),
        "facts of a region": np.hstack([rng.normal(size=(40, 5))[level[:, 0]], ill]),
        "ratings": (rng.normal(size=(rows, 1)) + rng.normal(0, 0.5, (rows, 8))).round().clip(-2, 2),
    }[kind]
    return x.astype(np.float32), ill[:, 0] ^ (rng.random(rows) < 0.1)


@pytest.mark.parametrize("rows", [100, 1000, 20_000])
@pytest.mark.parametrize(
    "kind",
    [
        "coins", "symptoms that go together", "rare symptoms", "one column for each level",
        "facts of a region", "ratings",
    ],
)  # fmt: skip
def test_honest_repeats_are_no_copies(kind, rows):
    for seed in range(5):
        x, y = honest(kind, np.random.default_rng(seed), rows)
        assert pd.DataFrame(x).assign(y=y).duplicated().any()
        assert not copied_rows(x, y).any()


@pytest.mark.parametrize("shape", [(3,), (50,), (8, 8, 1)])
@pytest.mark.parametrize("copies", [20, 2000])
def test_copies_are_found_in_tables_and_among_images(shape, copies):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(500, *shape)).round(2), rng.integers(2, size=500)
    rows = np.append(range(500), rng.integers(500, size=copies))
    assert list(np.flatnonzero(copied_rows(x[rows], y[rows]))) == list(range(500, 500 + copies))


def people(rows=600):
    rng = np.random.default_rng(0)
    age = rng.integers(20, 90, rows)
    table = pd.DataFrame({"age": age, "pressure": age + rng.normal(80, 3, rows)})
    return table.assign(
        decade=age // 10, site=np.arange(rows) % 3, label=age + rng.normal(0, 5, rows) > 60
    )


@pytest.mark.parametrize(
    "column",
    [
        {"patient_id": np.arange(600)},
        {"patient_id": np.arange(600) // 3},  # each of the three sites counts from 0
        {"ward_id": np.arange(600) % 7},
        {"postcode": [f"AB{number % 50}" for number in range(600)]},
        {"paid": np.arange(600) % 50},
    ],
)
def test_a_measurement_a_category_and_a_sites_own_count_are_no_repeated_identifier(column):
    assert repeats(people().assign(**column), client_column="site") == Repeats()


@pytest.mark.parametrize("name", ["PatientID", "Subject", "mrn", "k"])
def test_numbers_can_be_a_repeated_identifier_whatever_their_name(name):
    table = people(200).loc[np.repeat(range(200), 3)]
    table["pressure"] += np.random.default_rng(1).normal(size=600)
    table[name] = table.index + 1000
    assert repeats(table, client_column="site").identifier == name.lower()
    assert repeats(table, independent_rows=True) == Repeats()


def monitored(name, people=40, each=100):
    """Two fixed facts of each person, and many noisy measurements around the person's own level."""
    rng = np.random.default_rng(0)
    who = rng.permutation(np.repeat(range(people), each))
    voice = rng.normal(size=(people, 12))[who] + rng.normal(size=(len(who), 12))
    table = pd.DataFrame(voice).add_prefix("voice_").assign(**{name: who})
    facts = {"born": rng.integers(1930, 1980, people), "sex": rng.integers(2, size=people)}
    return table.assign(**{key: own[who] for key, own in facts.items()}, label=voice[:, 0] > 0)


@pytest.mark.parametrize("each", [3, 100, 1000])
def test_an_identifier_is_found_by_its_rows_however_many_each_person_has(each):
    assert repeats(monitored("v7", each=each)) == Repeats(identifier="v7")


def test_a_panel_without_fixed_facts_has_its_identifier_and_not_its_occasions():
    rng, (firm, wave) = np.random.default_rng(0), np.divmod(range(600), 20)
    sales = rng.normal(size=30)[firm] + wave / 20 + rng.normal(0, 0.4, 600)
    table = pd.DataFrame({"firm": firm, "wave": wave, "sales": sales, "label": sales > 0})
    assert repeats(table) == Repeats(identifier="firm")


@pytest.mark.parametrize("name", ["ward", "ward_id", "diagnosis", "u3", "unit_id"])
@pytest.mark.parametrize("count", [12, 40])
def test_a_column_that_only_groups_rows_is_no_identifier(name, count):
    rng = np.random.default_rng(0)
    group = rng.integers(count, size=2000)
    table = pd.DataFrame(rng.normal(size=(2000, 4))).add_prefix("lab_")
    table[name] = group
    if name != "unit_id":  # beside a name like an identifier's, these would be evidence enough
        table["floor"] = rng.integers(4, size=count)[group]
    risk = rng.normal(0, 0.5, count)[group] + table["lab_0"]
    assert repeats(table.assign(label=risk + rng.normal(size=2000) > 0)) == Repeats()


def test_of_nested_identifiers_the_coarser_is_taken_but_not_a_persons_own_fact():
    table = monitored("patient_id", people=90, each=5)
    assert repeats(table).identifier == "patient_id"  # and not the year of birth
    assert repeats(table.assign(family_id=table["patient_id"] // 3)).identifier == "family_id"
