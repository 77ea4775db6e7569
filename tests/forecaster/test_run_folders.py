"""A run's folder has one writer, which removes nothing of the user's."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from dpr import Forecaster
from dpr.cli import main
from dpr.forecaster import run_format
from dpr.forecaster.run_writer import lock_run_folder
from dpr.training.learner import Learner

DRAWN = ["fit", "data.csv", "--horizon=6", "--model=dlinear", "--epochs=2", "--out=run"]
FIT = [*DRAWN, "--no-plots"]
RUN = Path("run")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch, waves):
    monkeypatch.chdir(tmp_path)
    waves.to_csv("data.csv", index=False)
    for name in ("plot_forecast", "plot_training"):  # the real ones take seconds
        monkeypatch.setattr(Forecaster, name, lambda self, *_, **__: Figure((1 + self.seed, 1), 10))


def put(*names):
    for path in (RUN / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return contents()


def contents():
    return {str(path.relative_to(RUN)): path.read_bytes() for path in RUN.rglob("*") if path.is_file()}


def test_a_folder_with_a_checkpoint_of_the_users_is_not_empty(capsys):
    mine = put(".checkpoint/epoch9.pt")
    assert main(FIT) == main([*FIT, "--resume"]) == 1
    assert capsys.readouterr().err.count("is not empty") == 2
    assert contents() == mine


@pytest.mark.filterwarnings("default")
def test_overwriting_keeps_the_users_files_whatever_their_names(capsys):
    mine = put(".checkpoint/epoch9.pt", ".writing-thesis/one.tex", "experts.png", "training.png")
    mine = put("weights-0123456789ab.safetensors")
    for seed in "01":
        assert main([*DRAWN, "--overwrite", "--seed", seed]) == 0
        assert contents().items() >= mine.items()
        assert len(contents()) == len(mine) + 5
        assert "do not describe the new run: 'training.png', 'experts.png'" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run.json", "metrics.json"])
def test_a_users_file_that_has_the_name_of_a_runs_is_not_replaced(name, capsys):
    mine = put(name)
    assert main([*FIT, "--overwrite"]) == 1
    assert capsys.readouterr().err.startswith(f"dpr fit: error: {RUN / name} is not a run's")
    assert contents() == mine


@pytest.mark.filterwarnings("default:.*do not describe the new run")
def test_a_runs_pictures_go_with_it_unless_they_were_changed():
    assert main(DRAWN) == 0
    first = contents()
    assert main([*DRAWN, "--overwrite", "--seed=1"]) == 0
    assert contents()["forecast.png"] != first["forecast.png"]
    put("training.png")
    assert main([*FIT, "--overwrite"]) == 0
    assert [name for name in contents() if name.endswith(".png")] == ["training.png"]


@pytest.mark.filterwarnings("default:.*do not describe the new run")
def test_a_damaged_run_can_be_overwritten():
    assert main(FIT) == 0
    (RUN / "run.json").write_text('{"format_ver')
    assert main([*FIT, "--overwrite", "--seed=1"]) == 0
    assert Forecaster.load(RUN).seed == 1


@pytest.mark.parametrize("mistake", ["--horizon=500", "--level=0.8", "--learning-rate=1e38"])
def test_a_refused_fit_leaves_the_run_and_the_checkpoint_as_they_were(mistake):
    assert main(DRAWN) == 0
    before = put(".checkpoint/training.safetensors")
    assert main([*FIT, "--overwrite", mistake]) == 1
    assert contents() == before


def test_drafts_of_a_killed_fit_are_no_obstacle_and_are_cleared_away():
    put(".dpr.lock", ".checkpoint/.training.safetensors.0123456789abcdef.partial")
    assert main(FIT) == 0
    assert len(os.listdir(RUN)) == 4


@pytest.mark.parametrize("killed_at", ["weights", "run.json", "metrics.json", "series.csv", "training.png"])
def test_a_kill_leaves_no_report_beside_the_other_runs_model(killed_at, monkeypatch):
    again = [*DRAWN, "--seed=1"]
    assert main(again) == 0
    new = {name: content for name, content in contents().items() if not name.endswith(".json")}
    assert main([*DRAWN, "--overwrite"]) == 0
    old, rename = contents(), Path.replace

    def copy_as_a_kill_would_leave_it(draft, target):
        if target.name.startswith(killed_at):
            shutil.copytree(RUN, "killed")
        return rename(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_as_a_kill_would_leave_it)
        assert main([*again, "--overwrite"]) == 0
    shutil.rmtree(RUN)
    Path("killed").rename(RUN)
    run = Forecaster.load(RUN)
    assert run.seed == (killed_at not in ("weights", "run.json"))
    for name, content in contents().items():
        if name.endswith((".csv", ".png")):
            assert content == (new if run.seed else old)[name]
    if (RUN / "metrics.json").exists():
        assert json.loads(contents()["metrics.json"]) == run.metrics
    assert main([*again, "--resume"]) == 0
    assert contents().items() > new.items()
    assert len(contents()) == len(old)


def test_a_write_that_fails_names_its_file_and_changes_nothing(fitted, monkeypatch):
    assert main(DRAWN) == 0
    before, sync, calls = contents(), os.fsync, itertools.count()

    def fill_the_disk(descriptor):
        if next(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match=r"cannot write run.metrics\.json: No space"):
        fitted.save(RUN, overwrite=True)
    assert contents() == before


def test_the_switch_reaches_the_disk_before_the_old_weights_go(fitted, monkeypatch):
    assert main(FIT) == 0
    (old_weights,), synced = RUN.glob("weights-*"), []

    def record(folder):
        synced.append((Forecaster.load(folder).model, old_weights.exists()))

    monkeypatch.setattr("dpr.forecaster.run_writer.sync_folder", record)
    fitted.save(RUN, overwrite=True)
    assert ("dprnet", True) in synced
    assert not old_weights.exists()


def test_a_second_writer_is_refused_while_a_fit_trains(fitted, monkeypatch, capsys):
    fitted.save("other")
    step = Learner.step

    def intrude(self, *batch):
        if run_format.checkpoint_in(RUN).exists():
            monkeypatch.setattr(Learner, "step", step)
            for command in (
                [*FIT, "--resume"],
                [*FIT, "--overwrite"],
                ["pcr", "other", "data.csv", "--out=run"],
            ):
                assert main(command) == 1
            with pytest.raises(FileExistsError, match="another run is being written"):
                fitted.save(RUN, overwrite=True)
        return step(self, *batch)

    monkeypatch.setattr(Learner, "step", intrude)
    assert main(FIT) == 0
    assert capsys.readouterr().err.count("another run is being written to run") == 3
    assert Forecaster.load(RUN).model == "dlinear"


def test_a_killed_writer_gives_up_its_lock(fitted):
    with lock_run_folder(RUN, overwrite=False):
        (lock,) = RUN.iterdir()
    # The same lock as `lock_run_folder` takes, from a process that need not import torch.
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(); input()"
    RUN.mkdir()
    with subprocess.Popen([sys.executable, "-uc", hold, lock], stdin=-1, stdout=-1) as writer:
        writer.stdout.readline()
        with pytest.raises(FileExistsError, match="another run is being written"):
            fitted.save(RUN)
        writer.kill()
    fitted.save(RUN)
    assert Forecaster.load(RUN).metrics == fitted.metrics
