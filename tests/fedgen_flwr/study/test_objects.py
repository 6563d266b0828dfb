"""Modules, closures, instances and data sets, as a notebook has them."""

import copy
import re
import subprocess
import sys
from functools import partial

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import fedgen_flwr
from clients.protocol.plugins import given_objects
from examples.scaffold import Scaffold
from fedgen_flwr import InputError
from fedgen_flwr.config.objects import reference_to
from tests.support import ROOT, models, patients, run

PIXELS, LABELS = (torch.tensor(own[:200]) for own in load_digits(return_X_y=True))
X = (PIXELS / 16).float()
QUICK = {"K": 2, "R": 2, "epochs": 1, "nodes": 1}


def network(width, shape=(64,)):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(np.prod(shape), width), nn.Tanh(), nn.Linear(width, 10)
    )


def wide():
    return network(12)


def test_a_partial_and_a_closure_are_the_factory_that_they_stand_for():
    width = 12
    results = run(**QUICK, model=[wide, partial(network, 12), lambda: network(width)])
    assert len(np.unique(models(results), axis=0)) == 1
    width = 5  # which the results' own copy of the closure does not see
    assert results.estimator(2).predict(PIXELS.reshape(-1, 8, 8).numpy()).shape == (200,)


def test_an_instance_is_its_class_with_those_keys():
    by_key = run(features=0, strategy=Scaffold, global_lr=[0.5, 0.9])
    by_instance = run(features=0, strategy=[Scaffold(0.5), Scaffold(0.9)])
    np.testing.assert_array_equal(models(by_instance), models(by_key))


@pytest.mark.parametrize("shape", [(64,), (4, 16), (4, 2, 8)])
def test_a_trained_module_has_its_own_error_on_a_datasets_tensors_and_is_left_alone(shape):
    x, y = X.reshape(-1, *shape), (LABELS > 1).long()  # the first class is the rarer one
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.3)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    before, error = copy.deepcopy(net.state_dict()), (net(x).argmax(1) != y).float().mean().item()
    results = run(**QUICK, dataset=TensorDataset(x, y), model=net, lr=1e-9)
    row = results.runs.iloc[0]
    assert 0 < 0.8 * row["empirical_risk"] + 0.2 * row["population_risk"] == pytest.approx(error)
    assert results.estimator().score(x, y) == pytest.approx(1 - error)
    torch.testing.assert_close(results.estimator().module()(x), net(x))
    assert results.certificates.empty
    assert "independent-init=true" in " ".join(results.summary["notes"])
    vouched = run(**QUICK, dataset=TensorDataset(x, y), model=net, independent_init=True)
    assert "holdout" in set(vouched.certificates["name"])
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_layers_that_a_factory_shares_are_not_trained_in_place():
    body = nn.Linear(64, 8)
    before = body.weight.clone()
    keys = QUICK | {"model": lambda: nn.Sequential(nn.Flatten(), body, nn.Linear(8, 10))}
    first, again = (run(**keys, trainer="plain") for _ in range(2))
    np.testing.assert_array_equal(models(first), models(again))
    assert torch.equal(body.weight, before)
    assert first.certificates.empty


def test_another_process_needs_the_object_again_and_the_folder_has_no_pickle():
    torch.manual_seed(0)
    results = run(**QUICK, model=network(4))
    for path in filter(lambda path: path.is_file(), results.path.parent.rglob("*")):
        assert not re.search(rb"cloudpickle|torch\.nn", path.read_bytes())
    images = PIXELS.reshape(-1, 8, 8).numpy()
    predicted = results.estimator().predict(images)
    given_objects().clear()
    with pytest.raises(InputError, match="give it again"):
        fedgen_flwr.resume(trials=2, progress=False)
    with pytest.raises(InputError, match="give it again"):
        results.estimator().predict(images)
    with pytest.raises(InputError, match="the weights that it had then"):
        fedgen_flwr.resume(trials=2, model=network(4))
    np.testing.assert_array_equal(
        results.estimator(model=network(4).eval()).predict(images), predicted
    )
    other = network(4)
    other[2] = nn.ReLU()
    with pytest.raises(InputError, match="has other code or settings"):
        results.estimator(model=other)
    with pytest.raises(InputError, match="Give the model that was trained"):
        results.estimator(model=network(5), accept_edits=True).predict(images)
    torch.manual_seed(0)
    assert len(fedgen_flwr.resume(trials=2, model=network(4), progress=False).runs) == 2


SCRIPT = """
import dataclasses, functools, torch, fedgen_flwr
from fedgen_flwr.config.objects import reference_to
from flwr.serverapp.strategy import FedAdam
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.names = torch.nn.BatchNorm1d(3), {"a", "b", "c"}
@dataclasses.dataclass
class Rule(fedgen_flwr.Algorithm):
    size: float = 1
for thing in (Net(), lambda: Net(), Rule(2), FedAdam(), functools.partial(Net)):
    print(reference_to("", thing))
assert Net.__init__.__globals__ is globals()  # the user's class is left as it was
"""


@pytest.mark.slow
def test_an_object_has_the_same_name_in_every_process():
    names = {subprocess.check_output([sys.executable, "-c", SCRIPT]) for _ in range(2)}
    assert len(names) == 1


def test_objects_that_differ_have_different_names():
    def closure(width):
        return lambda: network(width)

    frozen = nn.Linear(1, 1)
    things = [closure(1), closure(2), lambda: network(1), lambda: wide(), partial(network, 1)]
    things += [partial(network, 2), nn.Tanh(), nn.ReLU(), nn.Dropout(0.1), nn.Dropout(0.2)]
    things += [nn.Linear(1, 1), copy.deepcopy(frozen), frozen.requires_grad_(False)]
    things += [partial(network, [nn.ReLU, nn.Tanh, last]) for last in (nn.ReLU, nn.Tanh)]
    things += [eval("lambda: [P for _ in range(1)]", {"P": P}) for P in (0, 1)]
    assert len({reference_to("model", thing) for thing in things}) == len(things)


def test_no_object_goes_to_another_machine():
    with pytest.raises(InputError, match="sends no pickle"):
        run(strategy=Scaffold(), engine="consortium")


def test_each_dataset_is_a_client_and_only_named_ones_count_as_independent():
    whole = TensorDataset(X, LABELS)
    parts = [Subset(whole, range(at, 200, 4)) for at in range(4)]
    keys = {"model": "logistic", "R": 2, "unseen": 1, "baselines": False}
    listed, named = run(dataset=parts, **keys), run(dataset=dict(enumerate(parts)), **keys)
    for results in (listed, named):
        assert list(results.clients["train_rows"] + results.clients["held_out_rows"]) == [50] * 4
    assert set(named.certificates["name"]) - set(listed.certificates["name"]) == {"new-client-mean"}


class Noisy(TensorDataset):
    def __getitem__(self, at):
        x, y = super().__getitem__(at)
        return x + 0.01 * torch.randn(64), y


def test_a_random_transform_hides_no_copies_and_gives_the_same_rows_each_time():
    rows, state = Noisy(X, LABELS), torch.get_rng_state()
    clients = {"north": Subset(rows, range(150)), "south": Subset(rows, range(50, 200))}
    first, again = (run(dataset=clients, model="logistic", R=2, baselines=False) for _ in range(2))
    assert list(first.clients["client"]) == ["north", "south"]
    assert first.runs["train_rows"][0] + first.runs["held_out_rows"][0] == 200
    assert first.config["dataset"] == again.config["dataset"]
    assert "drawn once" in " ".join(first.summary["notes"])
    assert torch.equal(torch.get_rng_state(), state)
    noise = np.load(first.config["dataset"])["x"][:150] - X[:150].numpy()
    assert len(np.unique(noise[:, 0].round(6))) > 140


class Unseedable(TensorDataset):
    def __getitem__(self, at):
        return np.random.default_rng().random(3), 0


def numbered(**classes):
    rows = TensorDataset(X, LABELS)
    rows.class_to_idx = classes
    return Subset(rows, range(50))


def test_hugging_faces_table_is_the_dataframe_without_its_hidden_columns():
    table = patients().drop(columns="site")
    rows = datasets.Dataset.from_pandas(table.assign(leak=table["ill"]))
    keys = {"model": "logistic", "label_column": "ill"}
    shown = rows.with_format("pandas", columns=list(table))
    np.testing.assert_array_equal(
        models(run(dataset=shown, **keys)), models(run(dataset=table, **keys))
    )
    assert len(run(dataset=[shown.shard(2, at) for at in range(2)], **keys).clients) == 2


def test_a_transform_is_applied_and_pictures_are_images():
    pixels = (15 * PIXELS).byte().reshape(-1, 8, 8).numpy()
    pictures = datasets.Dataset.from_dict(
        {"img": list(map(Image.fromarray, pixels)), "label": LABELS}
    )
    keys = {"model": "logistic", "R": 2, "K": 2}
    expected = models(run(dataset=(pixels, LABELS), **keys))
    for rows in (pictures, pictures.with_transform(lambda batch: batch)):
        np.testing.assert_array_equal(models(run(dataset=rows, **keys)), expected)
    scaled = pictures.with_transform(
        lambda batch: batch | {"img": np.ravel(batch["img"])[None] / 240}
    )
    np.testing.assert_allclose(
        models(run(dataset=scaled, **keys)), models(run(dataset=TensorDataset(X, LABELS), **keys))
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (DataLoader(TensorDataset(X, LABELS)), "Of a DataLoader give its dataset"),
        ({"train": TensorDataset(X, LABELS)}, "of a DatasetDict one split"),
        (Unseedable(X), "whatever the seed"),
        ([numbered(cat=0, dog=1), numbered(dog=0)], "number their classes differently"),
        (TensorDataset(X, X, LABELS), "is no pair"),
        ([TensorDataset(X, LABELS), TensorDataset(X[:, :3], LABELS)], "not numbers of one shape"),
        ([TensorDataset(X, LABELS), TensorDataset(X[:0], LABELS[:0])], "without rows"),
        (Subset([{"ids": X[0], "mask": X[0], "label": 0}], [0]), "has ids, mask, label"),
        (Subset([("a text", 0)], [0]), "tokenize"),
        (TensorDataset(X[:1].expand(19_000_000, 64), LABELS[:1].expand(19_000_000)), "the limit"),
    ],
)
def test_a_dataset_that_cannot_be_read_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        run(dataset=rows)


def test_on_round_gets_every_row_of_rounds_csv():
    rows = []
    results = run(features=0, R=[2, 3], trials=2, on_round=rows.append)
    found = pd.DataFrame(rows).sort_values(["run", "round"], ignore_index=True)
    pd.testing.assert_frame_equal(found, results.rounds)


@pytest.mark.slow
def test_the_pages_example_prints_what_it_says(capsys):
    page = (ROOT / "docs/python.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {"__name__": "notebook"})
    shown = re.findall(r"```text\n(.*?)```", page, re.DOTALL)[0]
    found, expected = (re.findall(r"0\.\d+", text) for text in (capsys.readouterr().out, shown))
    np.testing.assert_allclose(np.array(found, float), np.array(expected, float), atol=0.01)
