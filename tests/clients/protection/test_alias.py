"""The name under which a site's data are known to the server."""

import shutil

import pytest

from clients.protection.records import Records
from fedgen_flwr import InputError
from tests.support import patients

KEYS = {"model": "logistic", "R": 2}


def names_heard(sites):
    return {r.site: r.fingerprint for _, r in sites.heard.pairs() if hasattr(r, "fingerprint")}


def test_it_cannot_be_worked_out_from_the_rows(sites, monkeypatch):
    hashes, alias = set(), Records.alias
    monkeypatch.setattr(Records, "alias", lambda own, text: hashes.add(text) or alias(own, text))
    sites.hold(patients()).study(**KEYS)
    first = names_heard(sites)
    assert len(hashes) == 3
    assert [text for text in hashes if text.encode() in sites.heard.bytes] == []
    shutil.rmtree(sites.folder / "north")
    with pytest.raises(InputError, match="key"):  # the others notice its new key
        sites.study(**KEYS)
    assert [site for site, name in names_heard(sites).items() if name != first[site]] == ["north"]


def test_a_study_goes_on_until_a_cell_is_edited(sites):
    table = patients()
    results = sites.hold(table).study(**KEYS)
    first = names_heard(sites)
    sites.study(resume=str(results.path), trials=2)
    assert names_heard(sites) == first
    table.loc[0, "age"] += 1
    with pytest.raises(InputError, match="these have changed: north"):
        sites.hold(table).study(resume=str(results.path), trials=3)
