import errno
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import fedgen_flwr
from clients import node
from fedgen_flwr import InputError, RunError
from fedgen_flwr.results import files
from fedgen_flwr.results.folder import Folder
from tests.support import HOSPITALS, command, hear_ctrl_c, models, patients, run, small

STUDY = {
    "R": [2, 4],
    "strategy": ["fedadam", "tests.plugins:Halfway", "relay"],
    "update_noise": 0.01,
    "trials": 2,
}


def resume(*results, **keys):
    return fedgen_flwr.resume(*results, progress=False, nodes=1, **keys)


def assert_same(left, right):
    np.testing.assert_array_equal(models(left), models(right))
    for table in ("runs", "rounds", "certificates", "clients"):
        pd.testing.assert_frame_equal(
            getattr(left, table), getattr(right, table), check_like=True, atol=1e-6
        )


def interrupt_after(monkeypatch, calls):
    train, count = node.play_round, iter(range(calls))

    def interrupted(*arguments):
        trains = (arguments[1].assignments.shard >= 0).any()
        if trains and next(count, None) is None:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(node, "play_round", interrupted)


@pytest.mark.parametrize("calls", [0, 3, 6])
def test_an_interrupted_study_resumes_to_the_same_results(monkeypatch, calls):
    whole = small(**STUDY, nodes=1)
    with monkeypatch.context() as patch:
        interrupt_after(patch, calls)
        with pytest.raises(KeyboardInterrupt):
            small(**STUDY, nodes=1)
    stopped = fedgen_flwr.load()
    assert (stopped.status, len(stopped.runs)) == ("interrupted", 8 * (calls > 4))
    assert "fedgen resume" in command("show").out
    interrupt_after(monkeypatch, 8 - calls)  # no round is trained twice
    assert_same(resume(), whole)


def test_resume_is_exact_for_a_network(monkeypatch):
    keys = {
        "model": "resnet8",
        "K": 2,
        "n": 16,
        "R": 4,
        "batch_size": 4,
        "momentum": 0.5,
        "augment": True,
        "normalisation": "estimate",
        "evaluate_every": 2,
        "classes": "1,6",
        "nodes": 1,
    }
    whole = run(**keys)
    with monkeypatch.context() as patch:
        interrupt_after(patch, 3)
        with pytest.raises(KeyboardInterrupt):
            run(**keys)
    assert_same(resume(), whole)


def test_a_full_disk_keeps_the_finished_runs(monkeypatch, out):
    whole, fsync = small(**STUDY, nodes=1), files.os.fsync

    def full_after_one_part(descriptor):
        if list(out.glob("full/parts/*.safetensors")):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", full_after_one_part)
        with pytest.raises(RunError, match=r"No space left.*fedgen resume"):
            small(**STUDY, nodes=1, name="full")
    assert len(fedgen_flwr.load("full").runs) == 8
    assert not list(out.rglob("*.draft"))
    assert_same(resume("full"), whole)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_killed_process_resumes_to_the_same_results(out, how):
    keys = {
        "K": 4,
        "R": 30,
        "features": 600,
        "epochs": 4,
        "trials": 24,
        "memory": 0.002,
        "evaluate_every": 0,
        "report": "false",
    }
    words = [f"{key}={value}" for key, value in keys.items()]
    with subprocess.Popen(
        [sys.executable, "-m", "fedgen_flwr", "run", *words, "name=killed"],
        stderr=subprocess.PIPE,
        preexec_fn=hear_ctrl_c,
    ) as process:
        while not list(out.glob("killed/parts/*.safetensors")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        assert fedgen_flwr.load("killed").status == "running"
        with pytest.raises(InputError, match="Another process is writing"):
            resume("killed")
        process.send_signal(how)
        process.send_signal(signal.SIGCONT)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if how == signal.SIGINT else -9)
    stopped = fedgen_flwr.load("killed")
    assert stopped.status == "interrupted"
    assert 0 < len(stopped.runs) < 24
    assert_same(resume("killed"), run(**keys, nodes=1))


def test_added_trials_equal_a_study_that_had_them_from_the_start():
    keys = {
        "dataset": patients(),
        **HOSPITALS,
        "features": 50,
        "R": [1, 2],
        "unseen": 0.3,
        "nodes": 1,
    }
    more, whole = resume(run(**keys, trials=2).path, trials=5), run(**keys, trials=5)
    assert_same(more, whole)
    pd.testing.assert_frame_equal(more.baselines, whole.baselines)
    assert more.headline()["finding"] == whole.headline()["finding"]


def test_any_other_change_is_refused_by_name_and_nothing_is_lost(tmp_path):
    patients().to_csv(path := tmp_path / "rows.csv", index=False)
    done = run(dataset=path, **HOSPITALS, features=0, trials=2, name="done")
    before = {file: file.read_bytes() for file in done.path.rglob("*.*")}
    for keys, message in [({"lr": 0.5}, "lr=0.5 differs"), ({"trials": 1}, "only be added")]:
        with pytest.raises(InputError, match=message):
            resume("done", **keys)
    with pytest.raises(InputError, match="never overwritten"):
        small(name="done")
    patients(seed=1).to_csv(path, index=False)
    with pytest.raises(InputError, match="have changed: data"):
        resume("done", trials=3)
    assert {file: file.read_bytes() for file in done.path.rglob("*.*")} == before
    (config := done.path / "config.toml").write_text(config.read_text().replace("R = 10", "R = 5"))
    with pytest.raises(InputError, match="R was edited"):
        resume("done")
    assert fedgen_flwr.load("done").config["R"] == 10


def test_a_later_format_and_a_damaged_part_are_explained():
    results = small()
    next(results.path.glob("parts/*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(InputError, match="is damaged"):
        _ = fedgen_flwr.load().runs
    Folder(results.path).write_summary(results.summary | {"format_version": 99})
    with pytest.raises(InputError, match="Upgrade"):
        fedgen_flwr.load()
