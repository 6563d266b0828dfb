"""The table of all sites' people under secure sums: what pandas gives, less what would tell."""

import numpy as np
import pandas as pd
import pytest

from tests.clients.protection.conftest import Sites
from tests.support import HOSPITALS, patients, run
from tests.wards import totals_heard

TABLE = patients((200, 180, 160))
KEYS = HOSPITALS | {"model": "logistic", "secure_sums": True, "R": 1, "metrics": ""}
GROUPS = ["all", "outcome = no", "outcome = yes"]


def described(table, **keys):
    return run(dataset=table, **KEYS | keys).patients.set_index(["variable", "group"]).sort_index()


def shown(found, variable):
    return found.loc[variable, "value"].notna()[GROUPS].tolist()


@pytest.mark.parametrize("keys", [{}, {"model": "effects", "R": "auto"}, {"model": "trees"}])
def test_it_equals_pandas_overall_and_by_outcome(keys):
    found = described(TABLE, **keys)
    parts = TABLE, TABLE.query("ill == 'no'"), TABLE.query("ill == 'yes'")
    for group, rows in zip(GROUPS, parts, strict=True):
        own = found.xs(group, level="group")
        assert own.loc["people", "value"] == len(rows)
        for name in ("age", "marker"):
            expected = rows[name].mean(), rows[name].std()
            np.testing.assert_allclose(
                own.loc[name, ["value", "deviation"]].tolist(), expected, atol=0.051
            )
        assert own.loc["marker is missing", "count"] == rows["marker"].isna().sum()
        assert own.loc["pain = mild", "value"] == pytest.approx((rows["pain"] == "mild").mean())


def test_a_regression_has_one_column_and_a_patient_with_visits_counts_once():
    table = TABLE.assign(patient=TABLE.index // 2)
    found = described(table, label_column="age", model="linear", group_column="patient")
    assert set(found.index.get_level_values("group")) == {"all"}
    assert found.loc[("people", "all"), "value"] == len(table) / 2
    assert found.loc[("outcome", "all"), "value"] == pytest.approx(
        table["age"][::2].mean(), abs=0.051
    )


def test_small_cells_are_blank_and_do_not_follow_from_the_rest():
    table = TABLE.assign(blood=np.resize(["a", "a", "b"], len(TABLE)), dose=0.0)
    well, ill = (table.index[table["ill"] == word] for word in ("no", "yes"))
    table.loc[[*well[::8], *ill[:2]], ["blood", "dose"]] = "rare", 7.5
    found = described(table)
    for variable in ("blood = rare", "blood = a", "dose"):
        assert shown(found, variable) == [True, False, False]
    assert shown(found, "blood = b") == [True, True, True]


def test_a_sites_only_event_is_not_shown_as_the_one_exception():
    table = TABLE.assign(smokes=TABLE.index % 2)
    table.loc[table["site"] == "west", "ill"] = "no"
    table.loc[table["ill"] == "yes", "smokes"] = 1
    table.loc[400, ["ill", "smokes"]] = "yes", 0
    assert shown(described(table, held_out=0), "smokes") == [True, False, False]


def test_a_column_that_marks_a_site_is_not_summed_by_outcome(tmp_path):
    sites = Sites(tmp_path)
    table = TABLE.assign(scan=TABLE["age"].where(TABLE["site"] == "north") % 7)
    table["ward"] = np.where(table["site"] == "west", "own", "shared")
    results = sites.hold(table).study(model="trees", R=1)
    found = results.patients.set_index(["variable", "group"]).sort_index()
    for variable in ("scan", "scan is missing", "ward = own", "ward = shared"):
        assert shown(found, variable) == [True, False, False]
    events = table.query("ill == 'yes'").groupby("site").size()
    totals = [
        own for _, (sums,) in totals_heard(sites.heard) if (own := sums.get("all/patient sums"))
    ]
    assert len(totals) == 3
    assert not np.isin(totals[1]["counts"][0], events).any()


def test_no_sum_differs_from_the_trained_rows_by_a_few_people():
    table = TABLE.assign(patient=TABLE.index)
    again = pd.concat([table, table.iloc[:1].assign(age=99)])
    assert shown(described(again, group_column="patient", held_out=0), "age") == [False] * 3
    assert shown(described(again, group_column="patient"), "age") == [True] * 3

    rare = TABLE.assign(ill=np.where(TABLE.index % 60 == 0, "yes", "no"))
    assert shown(described(rare), "age") == [True, False, False]  # under 5 events do not train
    assert shown(described(rare, held_out=0), "age") == [True] * 3
