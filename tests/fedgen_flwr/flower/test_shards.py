"""Another app under the shard limit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as older
from flwr.serverapp import ServerApp
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import fedgen_flwr
from fedgen_flwr import InputError, RunError
from fedgen_flwr.flower.measured import client, cutting
from tests.fedgen_flwr.flower import quickstart
from tests.fedgen_flwr.flower.test_measured import serve
from tests.support import command


def play(rounds, app=quickstart.client, fraction=1.0):
    quickstart.TRAINED.clear()
    serve(quickstart.server, app, 3, **{"num-server-rounds": rounds, "fraction-train": fraction})
    return fedgen_flwr.load()


def test_the_quickstart_needs_six_lines_and_gets_disjoint_shards_and_a_report():
    lines = Path(quickstart.__file__).read_text().splitlines()[1:]
    assert sum("fedgen_flwr" in line for line in lines) + 1 <= 6  # its two files each import it
    results = play(4)
    for partition in range(3):
        shards = [rows for _, own, rows in quickstart.TRAINED if own == partition]
        everything = quickstart.load_data(partition, 3)[0].dataset.with_format(None)["row"]
        assert list(map(len, shards)) == [20] * 4
        assert sorted(np.concatenate(shards)) == sorted(everything)
    assert "receipts" in (results.path / "report.html").read_text("utf-8")


def test_the_empirical_risk_is_that_of_the_rows_that_trained_when_clients_sit_out():
    results, model = play(4, fraction=0.7), quickstart.net()
    model.load_state_dict(quickstart.MODELS[-1])
    x, y = load_digits(return_X_y=True)
    wrong = model(torch.tensor(x).float() / 16).argmax(1).numpy() != y
    trained = pd.DataFrame(quickstart.TRAINED, columns=["round", "client", "row"]).explode("row")
    assert len(trained) == 4 * 2 * 20
    by_client = pd.Series(wrong[trained["row"].astype(int)]).groupby(trained["client"].to_numpy())
    assert results.runs["empirical_risk"][0] == pytest.approx(by_client.mean().mean())


def test_runs_at_several_R_are_compared():
    table = fedgen_flwr.compare(play(1), play(3))
    assert list(table["R"]) == [1, 3]
    gaps = table["generalization_error"]
    assert table["generalization_error_difference"][1] == pytest.approx(gaps[1] - gaps[0])
    assert "num-server-rounds=3" in command("compare", *table["study"]).out


def test_a_client_that_trains_on_other_rows_and_says_so_is_caught(monkeypatch):
    honest = client._positions

    def first_shard_again(training, exchange):
        exchange.shards = [0]
        return honest(training, exchange)

    monkeypatch.setattr(client, "_positions", first_shard_again)
    with pytest.raises(RunError, match=r"round 2, client \d broke the shard limit"):
        play(3)
    assert fedgen_flwr.load().status == "failed"


def test_a_client_that_ignores_its_shard_and_reports_all_its_rows_is_caught(monkeypatch):
    cut = fedgen_flwr.rows_to_train
    monkeypatch.setattr(fedgen_flwr, "rows_to_train", lambda rows: (cut(rows), rows)[1])
    with pytest.raises(InputError, match="reports all its 80 examples"):
        play(2)


def test_a_client_that_scores_the_wrong_rows_gives_no_figure_for_them(monkeypatch):
    choose = fedgen_flwr.rows_to_score
    monkeypatch.setattr(fedgen_flwr, "rows_to_score", lambda *rows: (choose(*rows), rows[1])[1])
    assert "empirical_risk" not in play(1).runs
    monkeypatch.setattr(fedgen_flwr, "rows_to_score", lambda *rows: choose(*rows[::-1]))
    assert play(1).status == "failed"


def test_a_client_without_the_mod_is_refused():
    app = ClientApp()
    app.train()(quickstart.train)
    with pytest.raises(InputError, match="sent no receipt"):
        play(2, app)


def test_rows_that_are_split_anew_in_each_round_are_refused(monkeypatch):
    x, y = (torch.tensor(own) for own in load_digits(return_X_y=True))
    rng = np.random.default_rng(0)

    def unseeded(*_):
        rows = [{"img": x[at].float(), "label": y[at], "row": 0} for at in rng.permutation(50)]
        return DataLoader(rows[:40], 8), DataLoader(rows[40:], 8)

    monkeypatch.setattr(quickstart, "load_data", unseeded)
    with pytest.raises(InputError, match="differ from one call to the next"):
        play(2)


def test_more_rounds_than_rows_are_refused():
    with pytest.raises(InputError, match="80 training rows do not make 81 shards"):
        play(81)


@pytest.mark.parametrize("cuts", [True, False])
def test_the_older_api_has_shards_too_and_cannot_swallow_a_breach(cuts):
    seen = []

    class Mean(NumPyClient):
        def get_parameters(self, config):
            return [np.zeros(1)]

        def fit(self, parameters, config):
            rows = fedgen_flwr.rows_to_train(np.arange(6)) if cuts else np.arange(6)
            seen.extend(rows)
            return [parameters[0] + rows.mean()], len(rows), {}

        def evaluate(self, parameters, config):
            return 1.0, len(fedgen_flwr.rows_to_score(np.arange(6), np.arange(9))), {}

    parts = ServerAppComponents(strategy=older.FedAvg(), config=ServerConfig(num_rounds=3))
    server = fedgen_flwr.measured(ServerApp(server_fn=lambda context: parts), shards=True)
    app = ClientApp(lambda context: Mean().to_client(), [fedgen_flwr.measuring_mod])
    if cuts:
        serve(server, app, 2)
        assert sorted(seen) == sorted(2 * [*range(6)])
        assert list(fedgen_flwr.load().clients["train_rows"]) == [6, 6]
    else:
        with pytest.raises(InputError, match="sent no receipt"):
            serve(server, app, 2)


ROWS = np.arange(10, 20)
HOLDERS = {
    "array": (ROWS, list),
    "list": (list(ROWS), list),
    "pair": ((ROWS[:, None], torch.tensor(ROWS)), lambda pair: pair[1].tolist()),
    "frame": (pd.DataFrame({"y": ROWS}, index=ROWS[::-1]), lambda frame: list(frame["y"])),
    "data set": (TensorDataset(torch.tensor(ROWS)), lambda rows: [int(row[0]) for row in rows]),
}


@pytest.mark.parametrize(("rows", "read"), HOLDERS.values(), ids=HOLDERS)
def test_whatever_holds_the_rows_is_cut_alike(rows, read):
    assert cutting.count_rows(rows) == 10
    assert read(cutting.take(rows, np.array([1, 7]))) == [11, 17]
    assert cutting.mark_of_order(rows) == cutting.mark_of_order(rows)


def test_another_order_of_one_hot_labels_is_noticed():
    x, y = np.zeros((30, 2, 2)), np.eye(3)[np.arange(30) % 3]
    assert cutting.mark_of_order((x, y)) != cutting.mark_of_order((x, np.roll(y, 1, axis=0)))


def test_a_loader_whose_batches_would_not_be_the_shard_is_refused():
    rows = TensorDataset(torch.arange(10))
    with pytest.raises(InputError, match="sampler of its own"):
        cutting.take(DataLoader(rows, sampler=WeightedRandomSampler([1] * 10, 10)), np.arange(2))
    dropping = DataLoader(rows, 4, drop_last=True)
    with pytest.raises(InputError, match="would drop 2"):
        cutting.take(dropping, np.arange(6))
    assert len(cutting.take(dropping, np.arange(2), for_scoring=True)) == 1
