"""A message names a keyword in Python, and a flag on the command line."""

import warnings
from pathlib import Path

import pytest

from dpr import Forecaster, read_table
from dpr.cli import main
from dpr.plots import figure_saver

FIT = ["--horizon=2", "--lookback=4", "--model=dlinear", "--epochs=1", "--no-plots", "--out=run"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["batch_size", "header=0", "--missing none"])
def test_a_column_named_like_an_argument_stays_as_it_is(name, capsys):
    Path("overwrite=True.csv").write_text(f"a,{name}\n1,1\n2,no value\n3,3\n4,4\n")
    assert main(["fit", "overwrite=True.csv", *FIT]) == 1
    said = capsys.readouterr().err
    assert f"{name!r} holds 'no value'" in said
    assert "give --missing 'no value'; " in said
    assert said.endswith("with --columns A,B\n")
    with pytest.raises(ValueError, match=rf"{name!r} holds .* missing='no value'; .* columns=\['A', 'B'\]$"):
        read_table("overwrite=True.csv")


def test_a_file_named_like_an_argument_stays_as_it_is(capsys):
    Path(name := "overwrite=True.png").touch()
    assert main(["diagnose", "data.csv", "--plot", name]) == 1
    assert (
        f"{name} exists; choose another name for the plot, or pass --overwrite\n" in capsys.readouterr().err
    )
    with pytest.raises(FileExistsError, match=r"or pass overwrite=True$"):
        figure_saver(name)


def test_python_does_not_warn_of_what_the_command_noted_at_the_fit(waves):
    waves[["load", "price"]].to_csv("data.csv", header=False, index=False)
    assert main(["fit", "data.csv", *FIT]) == 0
    loaded = Forecaster.load("run")
    assert any("see --header 1" in note for note in loaded.metrics["data"]["notes"])
    assert any("see header=1" in str(note) for note in loaded.read("data.csv").notes)
    with warnings.catch_warnings(action="error"):
        loaded.predict("data.csv")
