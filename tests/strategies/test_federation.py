"""Real sites and their faults, on an in-process grid. tests/deployment has the real processes."""

import numpy as np
import pytest
from flwr.app import Error, Message, RecordDict

import fedgen_flwr
from clients.protocol.wire import PING
from fedgen_flwr import InputError, RunError, client_app
from fedgen_flwr.flower.engines.local import LocalGrid
from strategies import federation, pings
from tests.support import (
    HOSPITALS,
    RISKS,
    command,
    models,
    on_grid,
    patients,
    run,
    site_configs,
    site_grid,
)

TABLE = patients()
KEYS = {"R": 4, "features": 600, "epochs": 5, "lr": 0.1, "baselines": False}
AT_SITES = {**KEYS, "sites": "north,south,west", "label_column": "ill"}


@pytest.fixture(autouse=True)
def _quick_roll_call(monkeypatch):
    monkeypatch.setattr(federation, "_ROLL_CALL_SECONDS", 0.01)


class Faulty(LocalGrid):
    """Disturbs the last node's messages from round 3 on, `times` times."""

    fault, times, gone = "", 1, False

    def get_node_ids(self):
        return list(super().get_node_ids())[: -1 if self.gone else None]

    def _answer(self, message):
        if message.metadata.message_type == PING:  # as a site's process does
            return Message(RecordDict(), reply_to=message)
        return super()._answer(message)

    def push_messages(self, messages):
        ids = list(super().push_messages(messages))
        for id_, message in zip(ids, messages, strict=True):
            target = message.metadata.dst_node_id == max(self._contexts)
            if target and message.metadata.group_id.startswith("3.") and self.times:
                self.times -= 1
                self.gone = self.fault == "gone"
                del self._replies[id_]
                if self.fault == "error":
                    self.errors = [Message(Error(5, "node unavailable"), reply_to=message)]
        return ids

    def pull_messages(self, message_ids):
        errors, self.errors = getattr(self, "errors", []), []
        return [
            *super().pull_messages([id_ for id_ in message_ids if id_ in self._replies]),
            *errors,
        ]


def faulty(tmp_path, fault, times=1):
    grid = site_grid(TABLE, tmp_path, Faulty)
    grid.fault, grid.times = fault, times
    return grid


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"strategy": "relay", "intercept": True},
        {"strategy": "median"},
        {"per_round": 2, "weights": "size"},
        {"per_round": 2, "strategy": "examples.scaffold:Scaffold"},
    ],
)
def test_sites_with_a_file_each_equal_the_simulation(tmp_path, keys):
    table = TABLE[(TABLE["site"] != "south") | (TABLE["pain"] != "mild")]  # one lacks a category
    real = on_grid(site_grid(table, tmp_path), **AT_SITES, **keys, trials=2)
    simulated = run(dataset=table, **HOSPITALS, **KEYS, **keys, trials=2)
    np.testing.assert_allclose(models(real), models(simulated), atol=1e-6)
    np.testing.assert_allclose(real.runs[RISKS], simulated.runs[RISKS], atol=1e-9)
    np.testing.assert_allclose(
        real.certificates["value"], simulated.certificates["value"], atol=1e-5
    )


def test_a_site_can_be_an_unseen_client(tmp_path):
    results = on_grid(site_grid(TABLE, tmp_path, west={"role": "unseen"}), **AT_SITES)
    assert results.clients["role"].tolist() == ["participant", "participant", "unseen"]
    np.testing.assert_allclose(
        models(results),
        models(run(dataset=TABLE, **HOSPITALS, **KEYS, unseen_clients="west")),
        atol=1e-6,
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda rows: rows.rename(columns={"age": "years"}),
            r"Site south has extra columns \[years\] and lacks \[age\]",
        ),
        (lambda rows: rows.assign(age="old"), "numbers at north, west but text at south"),
        (lambda rows: rows.assign(ill=rows["ill"].eq("yes").astype(int)), "site south has 0, 1"),
        (lambda rows: rows.drop(columns="ill"), "Site south: label-column"),
        (lambda rows: rows[:50], "client 'south' into shards below its site's min-rows=10"),
    ],
)
def test_a_site_that_does_not_match_is_refused_by_name(tmp_path, spoil, message):
    grid = site_grid(TABLE, tmp_path)
    spoil(TABLE[TABLE["site"] == "south"].drop(columns="site")).to_csv(
        tmp_path / "south.csv", index=False
    )
    with pytest.raises(InputError, match=message):
        on_grid(grid, **AT_SITES)


def test_a_real_site_is_one_client(tmp_path):
    with pytest.raises(InputError, match="client-column='pain' names several"):
        on_grid(site_grid(TABLE, tmp_path), **AT_SITES, client_column="pain")


def test_a_site_does_not_name_its_rare_categories(tmp_path):
    table = TABLE.assign(pain=TABLE["pain"].mask(TABLE["site"] == "south", TABLE.index.map(hex)))
    results = on_grid(site_grid(table, tmp_path), **AT_SITES)
    assert results.model().card.schema.columns[-1].categories == ("mild", "none", "sévère")
    with pytest.raises(InputError, match="each category of 'pain' would be one"):
        run(dataset=table, **HOSPITALS, model="tests.plugins:five_inputs")


def test_the_wait_for_sites_has_a_deadline_and_names_who_is_missing(tmp_path):
    grid = LocalGrid(client_app.app, site_configs(TABLE, tmp_path)[:2])
    with pytest.raises(RunError, match="missing west; found north, south"):
        on_grid(grid, **AT_SITES, wait=0.2)
    with pytest.raises(InputError, match="sites='north,south'"):
        on_grid(grid, **KEYS, label_column="ill")


@pytest.mark.parametrize("fault", ["lost", "error"])
def test_a_retry_is_exact(tmp_path, fault):
    grid = faulty(tmp_path, fault, times=2)
    disturbed = on_grid(grid, **AT_SITES, timeout=0.05, update_noise=0.1)
    assert grid.times == 0
    np.testing.assert_array_equal(
        models(disturbed), models(on_grid(grid, **AT_SITES, update_noise=0.1))
    )


def test_a_ping_finds_a_lost_message_long_before_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(pings, "PING_SECONDS", 0.01)
    grid = faulty(tmp_path, "lost", times=2)
    disturbed = on_grid(grid, **AT_SITES)
    assert grid.times == 0
    np.testing.assert_array_equal(models(disturbed), models(on_grid(grid, **AT_SITES)))


@pytest.mark.parametrize("fault", ["gone", "lost", "error"])
@pytest.mark.slow
def test_a_site_that_stays_away_stops_the_study_and_resume_continues_it(tmp_path, fault):
    with pytest.raises(RunError, match="Site west"):
        on_grid(faulty(tmp_path, fault, 99), **AT_SITES, wait=0.05, timeout=0.05, name="stopped")
    resumed = on_grid(site_grid(TABLE, tmp_path), resume="stopped")
    whole = on_grid(site_grid(TABLE, tmp_path), **AT_SITES)
    np.testing.assert_array_equal(models(resumed), models(whole))
    assert resumed.summary["exchanges"] == whole.summary["exchanges"] - 2


def test_going_on_without_a_site_marks_the_results_and_certifies_nothing(tmp_path):
    results = on_grid(faulty(tmp_path, "gone"), **AT_SITES, wait=0.05, on_missing="continue")
    assert results.runs[["status", "remark"]].iloc[0].tolist() == [
        "incomplete",
        "went on without west",
    ]
    stayed = results.clients[:2]
    assert results.runs["population_risk"][0] == pytest.approx(
        np.average(stayed["risk"], weights=stayed["train_rows"])
    )
    assert results.certificates.empty
    assert "clients were dropped" in results.withheld["reason"][0]
    assert fedgen_flwr.load().report().exists()


@pytest.mark.slow
def test_runs_that_lost_a_site_are_not_compared_with_runs_that_had_it(tmp_path):
    keys = AT_SITES | {"R": [1, 4], "trials": 3}
    results = on_grid(faulty(tmp_path, "gone"), **keys, wait=0.05, on_missing="continue")
    assert results.runs["status"].tolist() == ["finished", "incomplete"] * 3
    assert set(results.certificates["R"]) == set(results.means()["R"]) == {1}
    assert results.advise() == []
    assert "lost clients that other runs had" in command("advise").err
    assert results.report().exists()
