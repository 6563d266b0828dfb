"""What people try in their first hour."""

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_diabetes, load_digits

import fedgen_flwr
from fedgen_flwr import InputError, RunError
from fedgen_flwr.analysis.intervals import Estimate
from tests import plugins
from tests.support import HOSPITALS, command, patients, run

QUICK = {"features": 0, "epochs": 2, "R": 2}


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("--R 5", "Keys have no dashes"),
        ("R=[1,5]", "R=a,b,c"),
        ("R=1..10", "R=a,b,c"),
        ("mu=0.1", "strategy=fedprox"),
        ("patients.csv", "dataset=patients.csv"),
        ("strategy=mine.py:rule", "Write mine:rule"),
        ("strategy=strategies:rule", "FedGen's own packages"),
        ("model=svm,linear", "model=logistic"),
    ],
)
def test_a_slip_on_the_command_line_gets_its_remedy(words, remedy):
    outcome = command("run", *words.split())
    assert outcome.code == 2
    assert remedy in outcome.err


@pytest.mark.parametrize("scale", [1, 0.37])
def test_a_measurement_is_not_trained_as_classes(scale):
    x, y = load_diabetes(return_X_y=True)
    with pytest.raises(InputError, match="set model=linear"):
        run(dataset=(x, scale * y))
    assert "a squared error of" in run(dataset=(x, y), model="linear").headline()["finding"]


def test_a_regression_on_two_classes_is_warned_of():
    table = patients().replace({"yes": 1, "no": 0})
    notes = run(dataset=table, **HOSPITALS, model="linear").summary["notes"]
    assert any("model=logistic" in note for note in notes)


def test_large_figures_have_the_digits_that_their_interval_supports():
    assert str(Estimate(2851.234, np.nan, 2851.234 + 525.398, 3)) == "2850 ± 530"


def test_images_are_predicted_without_labels_but_not_in_another_range(tmp_path):
    results, images = run(**QUICK, name="model"), load_digits().images[:12].astype(np.uint8)
    np.savez(tmp_path / "x.npz", x=images)
    (folder := tmp_path / "images").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:02d}.png")
    for source in (tmp_path / "x.npz", folder):
        found = [row["prediction"] for row in command("predict", "model", source, "--json").json]
        assert found == results.estimator().predict(images).tolist()
    with pytest.raises(InputError, match="Give them unscaled"):
        results.estimator().predict(images / 16)
    patients().to_csv(table := tmp_path / "table.csv")
    assert "not a table" in command("predict", "model", table).err
    assert command("predict", "model", folder, "--output", tmp_path / "no/x.csv").code == 2


class Flat(plugins.AddMean):
    def predict(self, models, x):
        return np.zeros((len(models), len(x)))


class Stateless(fedgen_flwr.Algorithm):
    def update(self, state, round):
        return round.mean


def test_plugins_that_return_the_wrong_thing_are_told_what_is_wanted():
    with pytest.raises(InputError, match=r"\[models, rows, outputs\], here \(1, 3, 10\)"):
        run(model=Flat)
    with pytest.raises(RunError, match="the model and the state"):
        run(**QUICK, strategy=Stateless)
    assert "no model yet" in command("predict", fedgen_flwr.load().path, "x.npz").err


def test_the_examples_learner_takes_images():
    results = run(model="examples.own_app.own_app:Logistic", classes="1 vs 6", n=20, R=2)
    assert results.runs["population_risk"][0] < 0.1


def test_a_bounds_name_alone_explains_it():
    outcome = command("bound", "holdout")
    assert outcome.code == 0
    assert "fedgen_flwr.bounds.holdout_binomial" in outcome.out


def test_results_can_be_resumed_as_they_are():
    assert len(fedgen_flwr.resume(run(**QUICK), trials=2, progress=False).runs) == 2
