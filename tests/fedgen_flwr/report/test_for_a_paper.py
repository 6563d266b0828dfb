"""The plot, the LaTeX table and the methods paragraph, against runs.csv and SciPy."""

import re
import shlex
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import fedgen_flwr
from fedgen_flwr import InputError
from fedgen_flwr.report.methods_section import methods_section
from fedgen_flwr.report.selection import fixed_at
from tests.support import run

SWEEP = {
    "model": "logistic", "R": [1, 4], "partition": "dirichlet", "alpha": [0.3, 3], "n": 20,
    "lr": 0.01, "epochs": 1, "unseen": 2, "trials": 6,
}  # fmt: skip
AWKWARD = r"[α] 5% & <b>_#1 {x} \end $ ~^|"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    return run(**SWEEP, output_dir=tmp_path_factory.mktemp("paper"))


def new_axes():
    return Figure().add_subplot()


def rows_of(table):
    body = table.partition(r"\midrule")[2].splitlines()
    return [line.removesuffix(r" \\").split(" & ") for line in body if line.endswith(r"\\")]


def numbers(cell):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", cell)]


def by_setting(results, values):
    return values.groupby([results.runs["alpha"], results.runs["R"]])


def test_a_plot_has_the_means_and_students_intervals_on_the_users_axes(swept):
    axes = new_axes()
    assert swept.plot("generalization_error", x="R", by="alpha", ax=axes) is axes

    gaps = by_setting(swept, swept.runs["generalization_error"])
    assert np.ravel([line.get_ydata() for line in axes.lines]) == pytest.approx(gaps.mean())
    ends = gaps.mean() + stats.t.ppf(0.975, 5) * gaps.sem()
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in axes.collections]
    assert all(tops >= ends.groupby("alpha").max() - 1e-12)
    assert [text.get_text() for text in axes.get_legend().texts] == ["alpha=0.3", "alpha=3"]


@pytest.mark.parametrize(("figure", "share"), [("generalization_error", 1), ("population_risk", 0)])
def test_beside_a_gap_a_bound_loses_the_training_error(swept, figure, share):
    axes = swept.plot([figure, "holdout"], alpha=3, ax=new_axes())

    bounds = swept.certificates.query("name == 'holdout'")["value"].to_numpy()
    expected = by_setting(swept, bounds - share * swept.runs["empirical_risk"]).mean()[3]
    drawn = [line.get_ydata() for line in axes.lines if len(line.get_ydata())]
    assert drawn[1] == pytest.approx(expected)
    assert all(drawn[1] > drawn[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": "holdot"}, "Did you mean 'holdout'"),
        ({"x": "K"}, "not among the swept keys"),
        ({"by": []}, "also sweeps alpha"),
        ({"alpha": 7}, "Choose one of 0.3, 3"),
        ({"alpha": [0.3, 3]}, "Choose one of 0.3, 3"),
        ({"y": []}, "names no figures"),
        ({"labels": ["rounds"]}, "Give a dict"),
        ({"y": ["population_risk", "bytes_sent"]}, "percentages"),
    ],
)
def test_a_plot_that_would_mislead_is_refused(swept, arguments, message):
    with pytest.raises(InputError, match=message):
        swept.plot(**arguments, ax=new_axes())


def test_a_table_has_the_accuracy_and_its_deviation_with_one_precision(swept):
    rows = rows_of(swept.latex("population_risk", accuracy=True, spread="deviation"))

    accuracies = by_setting(swept, 100 - 100 * swept.runs["population_risk"])
    found = np.array([numbers(row[2]) for row in rows])
    assert found == pytest.approx(accuracies.agg(["mean", "std"]).to_numpy(), abs=0.051)
    assert len({len(digits) for row in rows for digits in re.findall(r"\.(\d+)", row[2])}) == 1


def test_only_a_clear_winner_is_bold(tmp_path):
    def bold(**keys):
        results = run(model="logistic", R=2, trials=6, **keys)
        return ["bold" in row[-1] for row in rows_of(results.latex("population_risk"))]

    assert bold(n=[4, 100]) == [False, True]
    assert bold(n=30, lr=[0.1, 0.1001]) == [False, False]
    assert bold(n=30, partition="dirichlet", alpha=[0.05, 100]) == [False, False]  # no rivals


def test_a_key_is_fixed_by_its_value_or_its_spelling_and_groups_are_ruled_off(swept):
    assert swept.latex(alpha="0.3") == swept.latex(alpha=0.3)
    assert swept.latex(alpha=3).count(r"\midrule") == 1
    assert swept.latex().count(r"\midrule") == 2


def test_values_that_print_alike_are_fixed_apart():
    results = run(model="logistic", R=2, lr=[0.1, 0.1000001], trials=2)
    assert list(fixed_at(results.sweep, {"lr": 0.1}).runs["lr"]) == [0.1, 0.1]


def test_a_regressions_table_rounds_large_errors_and_says_what_its_bound_is_about():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=400), "label": rng.normal(0, 500, 400)})
    results = run(dataset=rows, model="linear", K=2, error_tolerance=300)

    table = results.latex("population_risk", "holdout")
    assert "300" in table.partition(r"\midrule")[0]
    risk = numbers(rows_of(table)[0][0])[0]
    assert risk % 1000 == 0
    assert risk == pytest.approx(results.runs["population_risk"].item(), abs=5000)


def test_users_text_stays_text(swept):
    table = swept.latex(labels={"alpha": AWKWARD, 0.3: AWKWARD}, caption=AWKWARD)
    assert {len(row) for row in rows_of(table)} == {4}
    assert not re.search(r"(?<!\\)[%#_~^]", table)
    assert table.isascii()
    assert table.count(r"\end") == 2


@pytest.mark.slow
def test_the_table_and_the_panels_fit_a_column_of_a_two_column_article(swept, tmp_path, need):
    need(shutil.which("pdflatex"), "needs pdflatex")
    table = swept.latex(
        "population_risk", "generalization_error", "holdout", labels={"alpha": "α"}, caption=AWKWARD
    )
    shutil.copy(swept.report().parent / "figures/risks-bound.pdf", tmp_path)
    (tmp_path / "a.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}" + table + r"\noindent\includegraphics{risks-bound.pdf}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "a.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "Overfull" not in log


def paragraph_of(results):
    return methods_section(results, results.headline())[0]


def test_the_command_in_the_methods_paragraph_repeats_the_study(swept):
    paragraph = paragraph_of(swept)
    for fact in ("α = 0.3", "R over {1, 4}", "2 further clients", "step size of 0.01", "6 trials"):
        assert fact in paragraph

    counts = swept.runs.query("alpha == 0.3")["held_out_rows"]
    assert f"measured on {counts.min():,} to {counts.max():,} rows" in paragraph

    words = shlex.split(re.search(r"`fedgen run (.*)`", paragraph)[1])
    keys = {word.split("=")[0].replace("-", "_"): word.split("=")[1] for word in words}
    again = fedgen_flwr.run(**keys, progress=False, report=False)
    pd.testing.assert_frame_equal(again.means(), swept.means())


@pytest.mark.parametrize(
    ("keys", "facts"),
    [
        (
            {"model": "trees", "R": 3, "depth": 2},
            ["up to 2 levels", "of 3 on its leaves", "missing"],
        ),
        ({"model": "logistic", "weight_decay": 0.01, "solver": "sgd"}, ["of 0.01", "values of x"]),
    ],
)
def test_the_paragraph_has_a_models_settings_and_no_path(keys, facts, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=300), "label": rng.integers(2, size=300)})
    table.loc[::9, "x"] = np.nan
    table.to_csv(tmp_path / "rows.csv", index=False)

    paragraph = paragraph_of(run(dataset=tmp_path / "rows.csv", K=2, **keys))
    assert [fact for fact in facts if fact not in paragraph] == []
    assert "dataset=rows.csv" in paragraph
    assert str(tmp_path) not in paragraph
