"""What a site with a policy refuses, and what it lets out."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from flwr.app import RecordDict
from sklearn.linear_model import LinearRegression

from clients.protection.policy import read_policy
from clients.protection.records import Records
from clients.protocol import wire
from fedgen_flwr import InputError, RunError
from fedgen_flwr.config.membership import Membership
from fedgen_flwr.study import small_cells
from fedgen_flwr.study.privacy import noise_for
from tests.support import DECLARED, HOSPITALS, ROOT, models, patients, run
from tests.wards import (
    ALONE,
    CELLS,
    DEFAULT,
    OPEN,
    first_sums_of_north,
    recover,
    with_names_and_notes,
    with_one_alone,
    write_policy,
)

pytestmark = pytest.mark.slow

LISTED = {"columns": ["Age", "marker", "ill"]}
UNMASKED = {"secure_sums": []}
EXACT = {"model": "logistic", "R": 2, "baselines": False}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label_column": "pain"}, "no column 'pain'. The columns are age, marker, ill. The site"),
        ({"missing": "pain=mild"}, "no column 'pain'"),
        ({"time_column": "pain"}, "no column 'pain'"),
        ({"model": "tests.plugins:perceptron"}, "does not list the plug-in"),
        ({"strategy": "examples.scaffold:Scaffold"}, "does not list the plug-in"),
        ({"metrics": "fedgen_flwr.metrics.specificity:Sensitivity"}, "does not list the plug-in"),
        ({"model": "mlp", "local": "tests.plugins:perceptron"}, "does not list the plug-in"),
        ({"dataset": "other.csv"}, "no other file"),
        ({"subset": "second"}, "no other file or sheet"),
        ({"R": 20}, "shard of . rows is below this site's min-rows=10"),
        ({"held_out": 0.02}, "rows to be scored is below"),
        ({"secure_sums": False}, "requires secure sums among north, south, west"),
        ({"strategy": "scaffold"}, "own model or state"),
    ],
)
def test_a_forbidden_request_is_refused_by_the_site_and_logged(sites, monkeypatch, keys, message):
    monkeypatch.setattr(Membership, "check_rows", lambda *_, **__: None)  # a careless server
    with pytest.raises(InputError, match=f"Site north: .*{message}") as refusal:
        sites.hold(patients(), LISTED).study(**{"R": 2, "features": 20} | keys)
    assert f"Site north: {sites.log()[-1]['refused']}" == str(refusal.value)


def test_a_listed_plug_in_is_loaded_and_an_unlisted_column_is_not_named(sites):
    policy = LISTED | UNMASKED | {"plug_ins": ["examples.scaffold:Scaffold"]}
    results = sites.hold(patients(), policy).study(R=2, strategy="examples.scaffold:Scaffold")
    assert [column.name for column in results.model().card.schema.columns] == ["age", "marker"]
    assert b"pain" not in sites.heard.bytes


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"independent_rows": True},
        {"categorical_columns": "name,code,note"},
        {"label_column": "name"},
        {"label_column": "zebedee-4"},
        {"label_column": "yes"},
        {"label_column": "note", "model": "linear"},
        {"client_column": "name"},
        {"group_column": "name"},
        {"group_column": "note"},
        {"time_column": "note"},
        {"header": True},
        {"header": False, "label_column": "column_8"},
    ],
    ids=str,
)
def test_no_name_or_note_leaves_whatever_the_keys(sites, keys):
    table, secrets = with_names_and_notes(3)
    try:
        sites.hold(table, {"group_column": "code"}).study(**EXACT | {"group_column": "code"} | keys)
    except InputError:
        assert keys
    heard = sites.heard.bytes.lower().replace(b"'zebedee-4'", b"")  # which the server said itself
    assert b"north" in heard
    assert [secret for secret in secrets if secret.encode() in heard] == []


def test_the_same_search_finds_names_that_the_owner_calls_categories(sites):
    table = with_names_and_notes(30)[0]
    sites.hold(table, {"independent_rows": True}).study(**EXACT)
    assert b"zebedee" in sites.heard.bytes


@pytest.mark.parametrize("keys", [{}, {"client_column": "patient_id"}, {"group_column": "visit"}])
def test_a_repeated_identifier_is_refused_whatever_role_the_identifier_is_given(sites, keys):
    table = with_names_and_notes(6)[0].rename(columns={"code": "patient_id"})
    table = table.drop(columns=["name", "note"]).assign(visit=table.index)
    table.loc[:5, "blood"] = "bombay"
    with pytest.raises(InputError, match="several rows for one person"):
        sites.hold(table).study(**EXACT | keys, independent_rows=True)
    assert b"bombay" not in sites.heard.bytes
    assert 'set group-column = "patient_id"' in sites.log()[-1]["kept_back"]


def test_a_policy_that_names_the_patients_counts_them(sites):
    table = with_names_and_notes(3)[0].drop(columns=["name", "note"])
    table.loc[:5, "blood"] = "bombay"
    sites.hold(table, {"group_column": "code"})
    with pytest.raises(InputError, match="Set group-column=code"):
        sites.study(**EXACT)
    with pytest.raises(InputError, match="min-rows=10"):  # 43 patients, with 129 rows
        sites.study(R=5, group_column="Code")
    assert "new groups" in sites.study(**EXACT, group_column="Code").headline()["guarantee"][0]
    assert b"bombay" not in sites.heard.bytes


def test_a_file_without_a_header_does_not_send_its_first_row_as_the_columns(sites):
    sites.hold(patients())
    north = sites.folder / "north.csv"
    north.write_text("Zebedee,<100,odd,perhaps\n" + north.read_text().partition("\n")[2])
    with pytest.raises(InputError, match="no column 'ill'"):
        sites.study()
    assert b"zebedee" not in sites.heard.bytes.lower()


@pytest.mark.parametrize("model", ["trees", "svm", "mlp"])
def test_a_model_that_reveals_rows_needs_the_owners_consent(sites, model):
    sites.hold(patients()).study(model=model, R=3)
    asked = next(request for request, _ in sites.heard.pairs() if getattr(request, "round", 0))
    with pytest.raises(InputError, match="revealing-models = true"):
        sites.hold(patients(), {"revealing_models": False}).study(model=f"logistic,{model}")
    assert sites.heard.pairs() == []
    with pytest.raises(InputError, match="revealing-models = true"):
        sites.ask_north(asked)


def test_a_site_that_a_study_does_not_name_says_nothing_of_its_data(sites):
    sites.hold(patients(), UNMASKED).study(sites="north,south", model="logistic")
    assert ["refused" in entry for entry in sites.log("west")] == [True]


def test_with_enough_noise_it_needs_none(sites):
    sites.hold(patients(), {"revealing_models": False})
    keys = DECLARED | {"features": 20, "passes": 2}
    assert sites.study(epsilon=10, **keys).status == "finished"
    with pytest.raises(InputError, match="epsilon above 10"):
        sites.study(epsilon=10.1, **keys)
    with pytest.raises(InputError, match="revealing-models = true"):
        sites.study(epsilon="1,inf", **keys)


@pytest.mark.parametrize(
    "keys", [{}, {"R": 2, "passes": 3}, {"schedule": "epochs", "R": 3}], ids=str
)
def test_a_site_goes_by_the_noise_and_not_by_the_epsilon_that_is_stated(sites, monkeypatch, keys):
    def too_little(config, plan):
        return replace(
            noise_for(config, plan), multiplier=0.99 * noise_for(config, plan).multiplier
        )

    sites.hold(patients(), DEFAULT)
    keys = DECLARED | keys | {"model": "logistic", "epsilon": 10}
    assert sites.study(**keys).status == "finished"
    monkeypatch.setattr("fedgen_flwr.study.privacy.noise_for", too_little)
    with pytest.raises(InputError, match="epsilon above 10"):
        sites.study(**keys)


def test_trees_need_secure_sums_under_any_policy(sites):
    sites.hold(patients(), UNMASKED)
    assert sites.study(model="trees", R=3).config["secure-sums"]
    with pytest.raises(InputError, match=r"Site north: Under a policy, .* need secure sums"):
        sites.study(model="trees", R=3, secure_sums=False)


def test_effects_at_sites_with_a_policy_are_masked_and_those_of_the_pooled_rows(sites):
    table = patients((300, 200, 150))
    results = sites.hold(table, UNMASKED).study(model="effects")
    assert results.config["secure-sums"]
    pooled = run(dataset=table, **HOSPITALS, model="effects")
    pd.testing.assert_frame_equal(results.coefficients(), pooled.coefficients(), rtol=1e-5)
    with pytest.raises(InputError, match="Under a policy, this model needs secure"):
        sites.study(model="effects", secure_sums=False)


def test_an_identifier_that_may_not_be_read_is_refused_without_its_name(sites):
    policy = {"columns": ["age", "pressure", "ill"]}
    table = with_names_and_notes(3)[0].rename(columns={"code": "patient_id"})
    with pytest.raises(InputError, match="several rows for one person"):
        sites.hold(table, policy).study(**EXACT)
    assert b"patient_id" not in sites.heard.bytes


@pytest.mark.parametrize("cell", ["a category", "a single 1"])
def test_the_second_releases_first_message_gave_a_patient_away(cell):
    stored = json.loads((ROOT / "tests/fixtures/first-sums-of-format-2.json").read_text())[cell]
    assert recover(stored[0], *map(np.array, stored[1:]), CELLS[cell][2]) == ALONE


@pytest.mark.parametrize("cell", CELLS)
def test_a_patient_who_is_alone_in_a_cell_is_recovered_only_without_the_cell_rule(sites, cell):
    sites.hold(with_one_alone(cell), OPEN).study(**EXACT)
    assert recover(*first_sums_of_north(sites.heard), CELLS[cell][2]) == ALONE
    results = sites.hold(with_one_alone(cell), UNMASKED).study(**EXACT)
    inputs, _, _, gradient, hessian = first_sums_of_north(sites.heard)
    at = inputs.index(CELLS[cell][2])
    assert not np.append(hessian[at], gradient[at]).any()
    assert CELLS[cell][2].replace("=", " = ") in results.summary["warnings"][0]


def test_a_site_without_masks_refuses_to_sum_a_small_cell(sites, monkeypatch):
    monkeypatch.setattr(small_cells, "_left_out", lambda *_: ())  # a careless server
    with pytest.raises(InputError, match="Site north: The request would sum a small cell"):
        sites.hold(with_one_alone("a single 1"), UNMASKED).study(**EXACT)


def test_two_laboratory_values_are_in_no_sum_for_scaling(sites):
    table = patients().assign(load=np.nan)
    table.loc[::9, "load"] = np.arange(47) + 1000.5
    for policy, counts in ((OPEN, {1, 2, 3, 4}), (UNMASKED, set())):
        results = sites.hold(table, policy).study(**EXACT)
        replies = [getattr(reply, "by_client", {}) for _, reply in sites.heard.pairs()]
        sums = [own["reserved/column sums"] for own in replies if "reserved/column sums" in own]
        found = {own["moments"][0, 0, 1] for own in sums} - {0}
        assert found <= counts
        assert bool(found) == bool(counts)
    assert results.model().card.task.scaling.deviation[1] == 1000


def test_a_min_count_above_a_sites_scaling_rows_keeps_the_scaling(sites):
    table, keys = patients((100, 100, 100)), {"model": "logistic", "solver": "sgd", "R": 2}
    strict = sites.hold(table, {"min_count": 11}).study(**keys).model().card.task.scaling
    plain = run(dataset=table, **HOSPITALS, **keys).model().card.task.scaling
    assert strict.deviation[0] == pytest.approx(plain.deviation[0]) != 1


def test_a_site_without_masks_sends_no_small_count(sites):
    table = patients((160, 140, 120, 60))
    table.loc[table["site"] == "east", ["age", "marker", "ill"]] = [35, 1, "no"]
    table.loc[table.index[-60:], "age"] += np.arange(60) % 9
    table.loc[table.index[-60:], "marker"] += np.arange(60) / 99
    table.loc[table.index[-2:], "ill"] = "yes"
    sites.hold(table, east={"role": "unseen"})
    results = sites.study(sites="north,south,west,east", model="logistic", classes="no,yes")
    reply = [r for asked, r in sites.heard.pairs() if getattr(asked, "masking", 1) is None][-1]
    (sums,) = reply.sums
    assert (
        sums["unseen/risk"]["risk"] / sums["unseen/risk"]["(weight)"]
        == 5 / reply.by_client["rows"]["unseen"][0]
    )
    assert [key for key in reply.by_client if "/" in key] == ["unseen/risk"]
    assert np.isnan(sums.pop("unseen/further losses")["loss"])
    others = {key: own for key, own in sums.items() if "unseen/" in key and "risk" not in key}
    assert {"unseen/constant guess", "unseen/auc"} < others.keys()
    assert all(np.isnan([*own.values()]).all() for own in others.values())
    assert any(
        "site east sends its figures without masks" in w for w in results.summary["warnings"]
    )
    assert results.report().exists()


def test_a_small_class_is_summed_only_under_masks_and_its_name_stays(sites):
    table = patients()
    table.loc[table.query("site == 'north' and ill == 'yes'").index[3:], "ill"] = "no"
    with pytest.raises(InputError, match=r"Site north: .* has fewer than min-count=5"):
        sites.hold(table, UNMASKED).study(**EXACT)
    assert sites.hold(table).study(**EXACT).summary["classes"] == ["no", "yes"]
    assert sites.log()[0]["texts"]["Describe.schema.classes"] == ["no"]


@pytest.mark.parametrize(
    "keys",
    [{"model": "logistic"}, {"model": "linear", "label_column": "age"}, {"model": "effects"}],
)
def test_a_cell_that_is_small_at_one_site_changes_nothing_under_masks(sites, keys):
    # Only south has implants and gaps, which would be left out for that.
    table = with_one_alone("a category").drop(columns="implant").fillna({"smoker": "no"})
    real, plain = sites.hold(table).study(**keys), run(dataset=table, **HOSPITALS | keys)
    np.testing.assert_allclose(models(real), models(plain), atol=1e-6)


def test_a_lone_category_takes_the_next_smallest_with_it_and_the_rest_is_the_plain_fit(sites):
    table = patients((300, 300, 201)).drop(columns="marker")
    table["pain"] = np.random.default_rng(0).permutation(["none"] * 500 + ["mild"] * 300 + ["odd"])
    results = sites.hold(table).study(model="linear", label_column="age", held_out=0, R=5)
    assert "pain = mild" in results.summary["warnings"][0]
    x = np.column_stack([table["pain"] == "none", table["ill"] == "yes"])
    expected = LinearRegression().fit(x, table["age"])
    np.testing.assert_allclose(results.estimator().predict(table), expected.predict(x), rtol=1e-6)
    weights = results.coefficients().set_index("input")["coefficient"]
    assert weights["pain = mild"] == pytest.approx(-expected.coef_[0], abs=1e-4)
    simulated = run(
        dataset=table,
        client_column="site",
        model="linear",
        label_column="age",
        held_out=0,
        min_count=5,
    )
    np.testing.assert_allclose(models(results), models(simulated), atol=1e-6)


def test_a_reason_that_quotes_a_cell_stays_in_the_log(sites):
    table = patients().astype({"age": object})
    table.loc[5, "age"] = "ask Dr Quill"
    with pytest.raises(InputError, match="stays at the site"):
        sites.hold(table).study()
    assert b"Quill" not in sites.heard.bytes
    assert "ask Dr Quill" in sites.log()[-1]["kept_back"]


def test_every_text_of_every_reply_is_in_the_log_and_nothing_leaves_without_it(sites, monkeypatch):
    sites.hold(patients()).study(**EXACT)
    assert (
        sum("asked" in entry for entry in sites.log()) == len(sites.heard.contents) // 3 + 1
    )  # north alone is asked for a model
    logged = json.dumps(sites.log(), ensure_ascii=False)
    assert all(text in logged for text in ("sévère", "marker", "yes", "a logistic regression"))

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Records, "append", full)
    with pytest.raises(RunError, match="log cannot be written"):
        sites.study(**EXACT)
    assert b"marker" not in sites.heard.bytes


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("min-count", "min_count", "unknown entry 'min_count'"),
        ("min-rows = 10", "", "set min-rows to a whole number"),
        ("= 5", "= 0", "set min-count to"),
        ('"all"', '"age, ill"', "set columns to a list"),
        ('"all"', "“all”", "straight quotes"),
        ('"west",', '"south",', "2 or more different"),
        ('"south",\n    "west",', "", "set secure-sums to a list of 2 or more"),
    ],
)
def test_a_policy_with_a_slip_is_not_guessed_at(tmp_path, old, new, message):
    write_policy(path := tmp_path / "policy.toml")
    path.write_text(path.read_text().replace(old, new), "utf-8")
    with pytest.raises(InputError, match=message):
        read_policy(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_policy_reads_the_same_however_it_was_saved(tmp_path, encoding):
    write_policy(path := tmp_path / "policy.toml", columns=["âge"])
    clean = read_policy(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_policy(path) == clean


@pytest.mark.parametrize(("step", "who"), [(-1, "on the server"), (1, "at this site")])
def test_a_site_says_which_side_to_upgrade(step, who):
    content = wire.to_content(None)
    content["fedgen"]["version"] += step
    with pytest.raises(InputError, match=f"Upgrade FedGen {who}"):
        wire.request_from(content)
    with pytest.raises(InputError, match="answers no other app"):
        wire.request_from(RecordDict())


def test_a_site_refuses_to_be_left_out_of_a_total_or_weighed_anew(sites):
    sites.hold(patients()).study(R=2, features=20)
    request = next(asked for asked, _ in sites.heard.pairs() if getattr(asked, "round", 0))
    given, uniform = request.assignments, tuple(replace(r, by_size=False) for r in request.runs)
    for changed, message in (
        (replace(request, assignments=replace(given, weight=0 * given.weight)), "every total"),
        (replace(request, round=0, assignments=replace(given, weight=0 * given.weight)), "every"),
        (replace(request, runs=(replace(request.runs[0], is_masked=False),)), "every total"),
        (replace(request, runs=uniform, assignments=replace(given, weight=np.ones(1))), "weight"),
    ):
        with pytest.raises(InputError, match=message):
            sites.ask_north(changed)


def test_a_personal_model_adds_only_the_sum_of_its_errors_to_what_leaves(sites):
    keys = {"model": "linear", "label_column": "age", "R": 2, "personalise": "finetune"}
    assert "population_personal_risk_se" in sites.hold(patients(), UNMASKED).study(**keys).runs
    replies = [reply for asked, reply in sites.heard.pairs() if getattr(asked, "round", 0)]
    names = {name for r in replies for name in r.sums[0].get("population/personal_risk", ())}
    assert {name for name in names if "weight" not in name} == {"personal_risk"}


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_study_says_if_the_errors_of_its_curve_may_be_raised(sites, is_masked):
    sites.hold(patients(), {} if is_masked else {"secure_sums": []})
    notes = sites.study(model="logistic", evaluate_every=10).summary["notes"]
    assert any("learning curve's errors may be too high" in note for note in notes) != is_masked
