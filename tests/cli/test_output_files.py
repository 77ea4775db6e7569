"""A file that a command writes appears whole or not at all."""

import errno
import os
import resource
import stat
from pathlib import Path

import pytest

from dpr.cli import main
from dpr.common.atomic_files import open_output

GALAXY = ["galaxy", "--separation=1", "--channels=2", "--steps=30", "--out"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, overwrite=True):
    with open_output(Path(path), overwrite) as file:
        file.write(b"new")


@pytest.mark.parametrize(
    "command",
    [
        ["predict", "run", "data.csv", "--out", "old.csv"],
        ["predict", "run", "data.csv", "--out", "old.csv.gz"],
        ["predict", "run", "data.csv", "--plot", "old.svg"],
        [*GALAXY, "old.csv"],
    ],
    ids=" ".join,
)
def test_a_write_that_fails_leaves_the_old_file(command, fitted, waves, capsys, monkeypatch):
    fitted.save("run")
    waves.to_csv("data.csv", index=False)
    Path(command[-1]).write_text("old")
    if "--plot" in command:
        fitted.plot_training()  # matplotlib writes its cache of fonts now, while it can
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # or the limit would cut a lazy import's .pyc short
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        code = main([*command, "--overwrite"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1
    assert f"cannot write {command[-1]}: File too large" in capsys.readouterr().err
    assert Path(command[-1]).read_text() == "old"
    assert sorted(os.listdir()) == ["data.csv", command[-1], "run"]


def test_a_link_is_followed_and_permissions_are_kept():
    real = Path("real")
    real.write_text("old")
    real.chmod(0o640)
    os.utime(real, (0, 0))
    os.symlink("real", "link")
    write("link")
    assert (os.readlink("link"), real.read_text()) == ("real", "new")
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert real.stat().st_mtime > 0


def test_a_new_file_has_the_usual_permissions_and_may_have_the_longest_name():
    Path("usual").touch()
    write("x" * 255, overwrite=False)
    assert os.stat("x" * 255).st_mode == os.stat("usual").st_mode


def test_a_read_only_file_is_not_replaced(monkeypatch, capsys):
    Path("old.csv").write_text("old")
    monkeypatch.setattr(os, "access", lambda *_: False)  # for root, no mode would do it
    assert main([*GALAXY, "old.csv", "--overwrite"]) == 1
    assert "read-only" in capsys.readouterr().err


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_file_that_appears_meanwhile_is_kept(hard_links, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "this disk has no links")

    if not hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    with pytest.raises(FileExistsError), open_output(Path("late"), overwrite=False):
        Path("late").write_text("mine")
    write("other", overwrite=False)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"late": "mine", "other": "new"}


def test_a_named_pipe_stays_one():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert main([*GALAXY, "pipe"]) == 0
        assert len(reader.read().splitlines()) == 31
    assert Path("pipe").is_fifo()


def test_standard_output_is_written_where_it_stands_even_if_it_is_a_file(capfd):
    os.write(1, b"before\n")
    assert main([*GALAXY, "/dev/stdout"]) == 0
    out, err = capfd.readouterr()
    assert (out.splitlines()[:2], len(out.splitlines())) == (["before", "c0,c1"], 32)
    assert "shared_mse" in err
