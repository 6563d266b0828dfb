"""Measuring another Flower app, and weights that were trained elsewhere."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server import strategy as older
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from scipy import stats
from sklearn.datasets import load_digits

import fedgen_flwr
from examples.measure_app.digits_app import client_app, server_app, task
from fedgen_flwr import InputError
from fedgen_flwr.flower.engines.local import LocalGrid
from tests.support import ROOT, command, run

NODES = 4
LR = ConfigRecord({"lr": 0.1})


def serve(server, client=client_app.app, nodes=NODES, **config):
    config = {"strategy": "FedAvg", "rounds": 3, "lr": 0.1, "model-file": ""} | config
    grid = LocalGrid.simulating(client, nodes)
    for node, context in grid._contexts.items():
        grid._contexts[node] = Context(1, node, context.node_config, RecordDict(), config)
    server(grid, Context(1, 1, {}, RecordDict(), config))


def direct_risks(state, nodes=NODES):
    """Return [nodes, 2]: each one's error rate on its training rows and on its test rows."""
    net = task.Net()
    net.load_state_dict(state)
    loaders = [task.load_data(node, nodes) for node in range(nodes)]
    return np.array([[1 - task.test(net, rows)["eval_acc"] for rows in pair] for pair in loaders])


def test_at_most_six_lines_of_the_example_are_about_fedgen_and_the_manual_has_them():
    files = (ROOT / "examples/measure_app").rglob("*.py")
    lines = [
        line.strip() for f in files for line in f.read_text().splitlines() if "fedgen_flwr" in line
    ]
    assert len(lines) <= 6
    assert all(line in (ROOT / "docs/measuring.md").read_text("utf-8") for line in lines)


@pytest.mark.parametrize("strategy", ["FedAvg", "FedAdam"])
@pytest.mark.slow
def test_the_wrapped_app_ends_in_the_same_model_and_the_risks_are_that_models(strategy, tmp_path):
    states = []
    for app in (server_app.server, server_app.app):
        serve(app, nodes=2, strategy=strategy, **{"model-file": str(tmp_path / "model.pt")})
        states.append(torch.load(tmp_path / "model.pt"))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    results = fedgen_flwr.load()
    row, risks = results.runs.iloc[0], direct_risks(states[0], 2)
    assert [row["empirical_risk"], row["population_risk"]] == pytest.approx(risks.mean(axis=0))
    assert list(results.rounds["round"]) == [1, 2, 3]
    assert row["bytes_sent"] == pytest.approx(
        3 * 2 * 2 * 2410 * 4, rel=0.06 if strategy == "FedAvg" else 0.5
    )
    errors = round(360 * row["population_risk"])
    assert results.certificates["value"][0] == pytest.approx(
        stats.beta.ppf(0.95, errors + 1, 360 - errors)
    )
    assert "which FedGen cannot check" in results.headline()["guarantee"][0]


def quiet_server(final):
    """An app that evaluates no client."""
    server = ServerApp()

    @server.main()
    def main(grid, context):
        result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord(task.Net().state_dict()), 2)
        final.update(result.arrays.to_torch_state_dict())

    return server


def client_with(mods, trained=None):
    client = ClientApp(mods=mods)
    client.evaluate()(client_app.evaluate)

    @client.train()
    def train(message, context):
        if trained is not None:
            trained.add(context.node_config["partition-id"])
        return client_app.train(message, context)

    return client


@pytest.mark.slow
def test_the_servers_line_alone_keeps_clients_unseen_and_scores_the_last_model(monkeypatch):
    monkeypatch.setattr("fedgen_flwr.flower.measured.grid.SETTLING_SECONDS", 0.01)
    final, trained = {}, set()
    serve(fedgen_flwr.measured(quiet_server(final), unseen=0.4), client_with([], trained), nodes=5)
    results, risks = fedgen_flwr.load(), direct_risks(final, 5)[:, 1]
    row, unseen = results.runs.iloc[0], sorted(set(range(5)) - trained)
    assert len(unseen) == 2
    assert row["population_risk"] == pytest.approx(risks[sorted(trained)].mean())
    assert row["unseen_risk"] == pytest.approx(risks[unseen].mean())
    assert "empirical_risk" not in row
    assert "measuring_mod" in results.summary["notes"][0]
    assert set(results.certificates["name"]) == {"holdout", "new-client-mean"}
    assert "in this one run" in command("show").out
    assert command("report").code == 0
    assert "cannot be resumed" in command("resume").err
    other = run(classes="all", features=0, trials=3)
    compared = fedgen_flwr.compare(other, results).iloc[1]
    assert compared["paired"] is False
    assert compared["population_risk_difference_high"] > compared["population_risk_difference"]


def faulty(fault):
    """A mod that makes node 1 misbehave when it evaluates."""

    def mod(message, context, call_next):
        if context.node_config["partition-id"] != 1 or message.metadata.message_type != "evaluate":
            return fedgen_flwr.measuring_mod(message, context, call_next)
        if fault == "fails":
            raise OSError("the disk is gone")
        if fault == "lacks the hook":
            return call_next(message, context)
        reply = fedgen_flwr.measuring_mod(message, context, call_next)
        reply.content["metrics"]["eval_acc"] = {"NaN": float("nan"), "percent": 85.0}[fault]
        return reply

    return mod


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("lacks the hook", ["node 101", "rows_to_score"]),
        ("fails", ["node 101", "the disk is gone", "an evaluate that works"]),
        ("NaN", ["client 1", "eval_acc=nan", "Check its rows"]),
        ("percent", ["client 1", "from 0 to 1"]),
    ],
)
@pytest.mark.slow
def test_a_faulty_client_is_named_and_the_training_goes_on(fault, words):
    serve(fedgen_flwr.measured(quiet_server(final := {})), client_with([faulty(fault)]))
    results = fedgen_flwr.load()
    (warning,) = results.summary["warnings"]
    assert all(word in warning for word in words)
    assert results.status == "finished"
    counted = direct_risks(final)[[0, 1, 2, 3] if fault == "lacks the hook" else [0, 2, 3], 1]
    assert results.runs["population_risk"][0] == pytest.approx(counted.mean())
    assert results.certificates.empty == (fault != "lacks the hook")


class OlderClient(NumPyClient):
    def __init__(self, node):
        self.net, self.loaders = task.Net(), task.load_data(node, NODES)

    def load(self, arrays):
        self.net.load_state_dict(
            dict(zip(self.net.state_dict(), map(torch.tensor, arrays), strict=True))
        )

    def fit(self, parameters, config):
        self.load(parameters)
        task.train(self.net, self.loaders[0], 0.1)
        return [tensor.numpy() for tensor in self.net.state_dict().values()], 1, {}

    def evaluate(self, parameters, config):
        self.load(parameters)
        found = task.test(self.net, fedgen_flwr.rows_to_score(*self.loaders))
        return found["eval_loss"], found["num-examples"], {"accuracy": found["eval_acc"]}


@pytest.mark.parametrize("fraction_evaluate", [0, 1])
@pytest.mark.slow
def test_an_app_of_the_older_api_is_measured_too(fraction_evaluate):
    last, first = OlderClient(0), [tensor.numpy() for tensor in task.Net().state_dict().values()]
    strategy = older.FedAvg(
        fraction_evaluate=fraction_evaluate,
        min_available_clients=NODES,
        min_fit_clients=NODES,
        initial_parameters=ndarrays_to_parameters(first),
        evaluate_fn=lambda _, arrays, __: last.load(arrays),
    )
    server = ServerApp(
        server_fn=lambda _: ServerAppComponents(strategy=strategy, config=ServerConfig(3))
    )

    def client_fn(context: Context):
        return OlderClient(context.node_config["partition-id"]).to_client()

    serve(fedgen_flwr.measured(server), ClientApp(client_fn, mods=[fedgen_flwr.measuring_mod]))
    rounds = fedgen_flwr.load().rounds
    assert list(rounds["round"]) == [1, 2, 3]
    found = rounds[["empirical_risk", "population_risk"]].iloc[-1]
    assert list(found) == pytest.approx(direct_risks(last.net.state_dict()).mean(axis=0))


def start(client, **arguments):
    grid = LocalGrid.simulating(client, 2)
    return fedgen_flwr.make_strategy(lr=0.1, report=False).start(grid, **arguments)


def test_fedgens_strategy_says_that_an_ordinary_app_does_not_answer():
    older_app = ClientApp(lambda context: OlderClient(0).to_client())
    for app in (client_app.app, older_app):
        with pytest.raises(InputError, match="does not answer FedGen's message `describe`"):
            start(app)


def test_a_model_of_the_nodes_own_learner_loads_again_and_start_takes_flowers_arguments():
    def rows(context):
        x, y = load_digits(return_X_y=True)
        node = context.node_config["partition-id"]
        return {f"node-{node}": (x[node::2], y[node::2])}

    first = task.Net()
    task.train(first, task.load_data(0, 1)[0], 0.1)
    start(
        fedgen_flwr.make_client_app(task.Net, rows),
        initial_arrays=ArrayRecord(first.state_dict()),
        num_rounds=2,
    )
    results = fedgen_flwr.load()
    assert results.runs["rounds"][0] == 2
    assert results.estimator().score(*load_digits(return_X_y=True)) > 0.8  # from scratch it is 0.5
    assert results.summary["unknown_history"]

    start(fedgen_flwr.make_client_app(lambda: task.Net(), rows))
    with pytest.raises(InputError, match=r"estimator\(model="):
        fedgen_flwr.load().estimator().predict(np.zeros((1, 64)))
    named = fedgen_flwr.load().estimator(model=f"{task.__name__}:Net")
    assert named.predict(np.zeros((1, 64))).shape == (1,)


def test_weights_from_elsewhere_are_scored_by_client_with_columns_in_the_files_order(tmp_path):
    net, (x, y) = task.Net(), load_digits(return_X_y=True)
    task.train(net, task.load_data(0, 1)[0], 0.1)
    torch.save(net.state_dict(), weights := tmp_path / "net.pt")
    table = pd.DataFrame(x).add_prefix("pixel ").assign(label=y, site=np.arange(len(y)) ** 2 % 7)
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    outcome = command(
        "evaluate", weights, path, f"model={task.__name__}:Net", "client-column=site", "--json"
    )
    wrong = (
        pd.Series(net(torch.tensor(x).float()).argmax(1).numpy() != y).groupby(table["site"]).mean()
    )
    headline = outcome.json["headline"]
    assert [client["risk"] for client in headline["clients"]] == pytest.approx(list(wrong))
    assert headline["population_risk"] == pytest.approx(wrong.mean())
    assert [bound["name"] for bound in headline["certificates"]] == ["holdout", "new-client-mean"]
    assert "model=module:factory" in command("evaluate", weights, path).err


def with_control_variates(final, model_key):
    """An app whose messages have other arrays before the model, and other ones for each client."""
    server = ServerApp()

    @server.main()
    def main(grid, context):
        model = ArrayRecord(task.Net().state_dict())
        for _ in range(3):
            contents = {
                node: {"control": ArrayRecord([np.full(3, node)]), model_key: model, "config": LR}
                for node in grid.get_node_ids()
            }
            final.update(model.to_torch_state_dict())
            messages = [Message(RecordDict(c), node, "train") for node, c in contents.items()]
            model = next(iter(grid.send_and_receive(messages))).content["arrays"]

    return server


def reading_the_model_from(key):
    def mod(message, context, call_next):
        message.content["arrays"] = message.content[key]
        return call_next(message, context)

    return client_with([mod])


@pytest.mark.parametrize(("key", "named"), [("arrays", ""), ("net", "net"), ("net", "")])
@pytest.mark.slow
def test_the_model_is_told_from_other_arrays(key, named):
    server = fedgen_flwr.measured(with_control_variates(final := {}, key), model=named)
    serve(server, reading_the_model_from(key))
    results = fedgen_flwr.load()
    if key == "net" and not named:
        assert "measured(model=...)" in results.summary["warnings"][0]
        assert "fedgen resume" not in command("show").out
    else:
        assert results.runs["population_risk"][0] == pytest.approx(direct_risks(final)[:, 1].mean())


def test_a_round_in_which_every_client_fails_is_counted_and_named():
    def failing(message, context, call_next):
        if (
            message.metadata.message_type == "train"
            and message.content["config"]["server-round"] == 2
        ):
            raise OSError("the network is down")
        return call_next(message, context)

    serve(server_app.app, client_with([failing]))
    results = fedgen_flwr.load()
    risks = results.rounds.set_index("round")["population_risk"]
    assert risks[1] == risks[2] != risks[3]
    assert "failed in round 2" in results.summary["warnings"][0]


def test_masked_models_count_as_traffic():
    strategy = older.FedAvg(
        min_available_clients=NODES,
        min_fit_clients=NODES,
        initial_parameters=ndarrays_to_parameters(
            [t.numpy() for t in task.Net().state_dict().values()]
        ),
    )
    server = ServerApp()

    @server.main()
    def main(grid, context):
        workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(3, 2))
        workflow(grid, LegacyContext(context, ServerConfig(2), strategy))

    def client_fn(context: Context):
        return OlderClient(context.node_config["partition-id"]).to_client()

    def with_its_own_copy(message, context, call_next):  # as a real node has; the mod changes it
        return call_next(copy.deepcopy(message), context)

    serve(fedgen_flwr.measured(server), ClientApp(client_fn, [with_its_own_copy, secaggplus_mod]))
    one_way = 2 * NODES * 2410 * 4
    # A model goes down in float32, and comes back masked in int64. The rest is keys.
    assert 3 * one_way < fedgen_flwr.load().runs["bytes_sent"][0] < 4.5 * one_way


def test_another_metric_is_no_error_rate_and_the_folder_claims_no_data_set():
    def with_auc(message, context, call_next):
        reply = call_next(message, context)
        reply.content["metrics"]["eval_auc"] = 0.75
        return reply

    serve(fedgen_flwr.measured(quiet_server({}), accuracy="eval_auc"), client_with([with_auc]))
    results = fedgen_flwr.load()
    assert "It is judged by 1 − eval_auc" in results.headline()["description"]
    assert results.certificates.empty
    assert not {"dataset", "model"} & results.config.keys()


@pytest.mark.parametrize("uses_it", [True, False])
@pytest.mark.slow
def test_a_model_with_a_local_head_is_not_taken_for_the_global_one(uses_it, monkeypatch):
    def keeping_a_head(message, context, call_next):
        if message.metadata.message_type == "train":
            reply = call_next(message, context)
            context.state["own"] = reply.content["arrays"]
            return reply
        if uses_it and "own" in context.state:
            message.content["arrays"] = context.state["own"]
        return call_next(message, context)

    monkeypatch.setattr("fedgen_flwr.flower.measured.grid.SETTLING_SECONDS", 0.01)
    client = client_with([fedgen_flwr.measuring_mod, keeping_a_head])
    serve(fedgen_flwr.measured(quiet_server({}), unseen=1), client)
    results = fedgen_flwr.load()
    assert ("a client's own model errs" in results.headline()["guarantee"][0]) == uses_it
    assert ("participation_gap" in results.runs) != uses_it


def client_that_reports(step=0.0, **metrics):
    client = ClientApp()
    client.train()(client_app.train)

    @client.evaluate()
    def evaluate(message, context):
        shift = context.run_config.get("seed", 0) + context.run_config["lr"]
        shift += step * context.node_config["partition-id"] ** 2
        found = {name: value + shift for name, value in metrics.items()} | {"num-examples": 10}
        return Message(RecordDict({"metrics": MetricRecord(found)}), reply_to=message)

    return client


def test_any_metric_is_reported_under_its_own_name():
    app = fedgen_flwr.measured(quiet_server({}), metrics=["rmse", "bleu"])
    serve(app, client_that_reports(rmse=12.0, bleu=31.0), nodes=2)
    results = fedgen_flwr.load()
    assert results.risk_kind == "rmse"
    figures = results.runs.loc[0, ["population_risk", "population_bleu"]]
    assert figures.tolist() == pytest.approx([12.1, 31.1])
    assert "bleu" in command("show").out


@pytest.mark.slow
def test_compare_names_what_differs_and_pools_the_seeds():
    for lr, seed in ((0.1, 0), (0.1, 2), (0.3, 1), (0.3, 5)):
        app = fedgen_flwr.measured(quiet_server({}), name=f"{lr}-{seed}")
        serve(app, client_that_reports(loss=1.0), nodes=2, lr=lr, seed=seed)
    table = fedgen_flwr.compare("0.1-0", "0.3-1", "0.1-2", "0.3-5")
    assert table[["setting", "trials"]].to_numpy().tolist() == [["lr=0.1", 2], ["lr=0.3", 2]]
    expected = stats.ttest_ind([2.3, 6.3], [1.1, 3.1], equal_var=False).confidence_interval()
    assert table["population_risk_difference_high"][1] == pytest.approx(expected.high)
    assert "2 ± 13" in command("compare", "0.1-0", "0.1-2").out  # 2.1, to its interval's digits


def test_an_apps_error_has_wilsons_interval_as_a_studys_has():
    serve(fedgen_flwr.measured(quiet_server({})), nodes=2)
    results = fedgen_flwr.load()
    found, rows = results.means().iloc[0], results.clients["held_out_rows"].sum()
    wilson = stats.binomtest(round(found["population_risk"] * rows), rows).proportion_ci(
        method="wilson"
    )
    assert found[["population_risk_low", "population_risk_high"]].tolist() == pytest.approx(
        wilson, abs=1e-4
    )


def test_an_apps_loss_has_students_interval_over_its_clients():
    serve(fedgen_flwr.measured(quiet_server({})), client_that_reports(step=0.1, loss=1.0), nodes=3)
    results = fedgen_flwr.load()
    losses, found = results.clients["risk"], results.means().iloc[0]
    assert results.runs["population_risk_se"].iloc[0] == pytest.approx(stats.sem(losses))
    expected = stats.ttest_1samp(losses, 0).confidence_interval()
    assert found[["population_risk_low", "population_risk_high"]].tolist() == pytest.approx(
        expected
    )
