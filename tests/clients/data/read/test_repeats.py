"""Telling copied rows and repeated identifiers from what independent rows also show."""

import numpy as np
import pandas as pd
import pytest

from clients.data.read.columns import to_dataset
from clients.data.read.copies import copied_rows
from clients.data.read.files import frame_sheet
from clients.protocol.specs import DataSpec, Repeats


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
