"""Using a model elsewhere: as ONNX, and on a new site's rows."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

from tests.support import HOSPITALS, command, patients, run

WITHOUT_FEDGEN = """
import json, sys
sys.modules.update(dict.fromkeys(["fedgen_flwr", "clients", "torch", "flwr", "onnx"]))
import numpy as np, onnxruntime
session, columns = onnxruntime.InferenceSession(sys.argv[1]), json.load(sys.stdin)
kinds = {"tensor(string)": object, "tensor(double)": float, "tensor(float)": np.float32}
inputs = {i.name: np.array(columns[i.name], kinds[i.type]) for i in session.get_inputs()}
outputs = session.run(None, inputs)
print(json.dumps({o.name: value.tolist() for o, value in zip(session.get_outputs(), outputs)}))
"""


def exported(results, columns):
    outcome = command("export", results.path, path := results.path / "model.onnx")
    assert outcome.code == 0, outcome.err
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_FEDGEN, path],
        input=json.dumps(columns),
        text=True,
        capture_output=True,
        check=False,
    )
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "keys",
    [
        {"model": "logistic", "target_sensitivity": 0.9},
        {"model": "svm", "features": 200},
        {"model": "svm", "features": 200, "kernel": "rbf", "label_column": "ward"},
        {"model": "mlp", "hidden": "8"},
        {"model": "linear", "solver": "sgd", "label_column": "age"},
        {"model": "mlp", "hidden": "8", "classes": "none", "label_column": "age"},
    ],
    ids=lambda keys: "-".join(map(str, keys.values())),
)
@pytest.mark.slow
def test_onnx_runtime_predicts_the_same_from_raw_columns(keys):
    table = patients().assign(ward=lambda t: t.index % 3 + 1)
    table.loc[::9, "pain"], table.loc[::7, "marker"] = None, -9
    keys = HOSPITALS | {"categorical_columns": "ward", "missing": "marker=-9", "R": 2} | keys
    results = run(dataset=table, baselines=False, **keys)
    new = table.head(40).assign(pain=[" SÉVÈRE", "Mild", "unheard of", "NA", ""] * 8)
    new = new.assign(ward=["1", "2.0", "7", "nan"] * 10)
    outputs, model = exported(results, new.to_dict("list")), results.estimator()
    if "output_value" in outputs:
        np.testing.assert_allclose(outputs["output_value"], model.predict(new), rtol=1e-5)
        return
    assert outputs["output_label"] == [str(label) for label in model.predict(new)]
    scores = np.array(outputs["output_scores"])
    ahead = scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores
    np.testing.assert_allclose(ahead, model.decision_function(new), atol=1e-4)
    if keys["model"] != "svm":
        np.testing.assert_allclose(
            outputs["output_probability"], model.predict_proba(new), atol=1e-5
        )
    if "target_sensitivity" in keys:
        assert outputs["output_flagged"] == model.flag(new).tolist()


@pytest.mark.slow
def test_a_network_for_images_is_exported_too():
    results, x = run(model="cnn", K=2, n=40, R=1), load_digits().images[:5, ..., None]
    scores = exported(results, {"x": x.tolist()})["output_scores"]
    np.testing.assert_allclose(scores, results.estimator().decision_function(x), atol=1e-4)


def test_evaluate_leaves_out_the_rows_that_the_model_was_trained_on(tmp_path):
    table, new = patients(), patients((100,), seed=1)
    table.to_csv(study := tmp_path / "study.csv", index=False)
    results = run(dataset=study, **HOSPITALS, features=0, held_out="checkpoint")
    new.to_csv(tmp_path / "new.csv", index=False)
    pd.concat([new, table.sample(30, random_state=0)]).to_excel(
        tmp_path / "mixed.xlsx", index=False
    )
    fresh, mixed = (
        command("evaluate", results.path, tmp_path / n, "--json").json
        for n in ("new.csv", "mixed.xlsx")
    )
    assert (fresh["rows"], fresh["notes"]) == (100, [])
    assert 96 <= mixed["rows"] <= 108  # a tenth of the study's rows only scaled the columns
    assert f"trained on {130 - mixed['rows']} of these 130 rows" in mixed["notes"][0]
    study.unlink()
    assert "cannot check" in command("evaluate", results.path, tmp_path / "mixed.xlsx").out


def test_new_rows_that_equal_old_ones_by_chance_are_kept(tmp_path):
    def coarse(seed):
        return patients(seed=seed).assign(age=lambda t: t["age"] // 20).drop(columns="marker")

    results = run(dataset=coarse(0), **HOSPITALS, features=0)
    coarse(1).to_csv(path := tmp_path / "new.csv", index=False)
    assert command("evaluate", results.path, path, "--json").json["rows"] == 420
