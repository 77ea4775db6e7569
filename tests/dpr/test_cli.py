import io
import json
import re
import subprocess
import sys

import pandas as pd
import pytest
from matplotlib.image import imread

from dpr import Forecaster
from dpr.cli import main
from dpr.plots import forecast_figure

FIT = ["fit", "data.csv", "--horizon", "6", "--lookback", "24", "--epochs", "1", "--out", "runs/first"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, waves):
    monkeypatch.chdir(tmp_path)
    waves.to_csv("data.csv", index=False)
    return tmp_path


def test_help_does_not_load_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dpr", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert all(command in result.stdout for command in ("fit", "demo", "bench", "info"))
    assert not re.search(r"\| +(torch|numpy|pandas)$", result.stderr, re.MULTILINE)
    assert re.search(r"\| +argparse$", result.stderr, re.MULTILINE)


def test_fit_writes_a_run_with_the_options_given(folder, capsys):
    options = ["--protocol", "paper", "--seed", "3", "--d-model", "8", "--backend", "reference"]
    assert main([*FIT, *options]) == 0
    metrics = json.loads((folder / "runs/first/metrics.json").read_text())
    assert (metrics["backend"], metrics["test"]["windows"], len(metrics["epochs"])) == ("reference", 51, 1)
    loaded = Forecaster.load("runs/first")
    assert (loaded.seed, loaded.model_options["d_model"], loaded.columns) == (3, 8, ["load", "price"])
    out, err = capsys.readouterr()
    assert f"MSE {metrics['test']['mse']:.4f}" in out
    assert "training: 100%" in err
    assert "training" not in out


def test_a_run_is_not_overwritten_unasked_and_the_refusal_comes_before_training(capsys):
    assert main(FIT) == 0
    capsys.readouterr()
    assert main([*FIT, "--seed", "1"]) == 1
    assert capsys.readouterr().err.startswith("dpr fit: error: runs/first is not empty")
    assert Forecaster.load("runs/first").seed == 0
    assert main([*FIT, "--seed", "1", "--overwrite"]) == 0
    assert Forecaster.load("runs/first").seed == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["fit", "absent.csv", *FIT[2:]], "cannot read absent.csv"),
        (["fit", ".", *FIT[2:]], "cannot read ."),
        ([*FIT, "--horizon", "0"], "horizon is 0"),
        ([*FIT, "--horizon", "500"], "has 400 rows"),
        ([*FIT, "--horizon", "9" * 30], "horizon is 999"),
        ([*FIT, "--d-model", "9" * 30], "d_model is 999"),
        ([*FIT, "--model", "arima"], "model is 'arima'"),
        ([*FIT, "--device", "gpu"], "device is 'gpu'"),
        ([*FIT, "--device", "cpu", "--backend", "cuda"], "backend 'cuda' cannot run"),
        ([*FIT, "--out", "data.csv/run"], "data.csv is not a folder"),
    ],
)
def test_bad_input_gives_one_line_and_no_run(folder, capsys, arguments, cause):
    assert main(arguments) == 1
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert cause in err
    assert not (folder / "runs").exists()


@pytest.mark.parametrize("arguments", [[], ["train"], FIT[:2], [*FIT, "--horizon", "six"]], ids=str)
def test_bad_usage_gives_one_line(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_names_cannot_steer_the_terminal(waves, capsys):
    waves.rename(columns={"load": "\x1b[2Jload", "price": "温度"}).to_csv("data.csv", index=False)
    assert main([*FIT, "--out", "\x1b[31mrun"]) == 0
    assert main(["fit", "\x1b[31mabsent", *FIT[2:]]) == 1
    shown = "".join(capsys.readouterr())
    assert "\x1b" not in shown
    assert all(text in shown for text in (r"\x1b[2Jload", "温度", r"\x1b[31mrun", r"\x1b[31mabsent"))


def test_names_are_not_typeset_as_formulas():
    name = r"cost in $ \per $1,000"
    series = pd.Series([1.0, 2.0], name=name)
    figure = forecast_figure(series, series, title=name)
    figure.savefig(io.BytesIO())  # as a formula, the name would not parse
    assert figure.axes[0].get_ylabel() == name


def test_the_demo_beats_the_year_before_and_saves_a_plot(folder, monkeypatch, capsys):
    monkeypatch.setattr("dpr.bench.quick_comparison", lambda: "the comparison")  # it has tests of its own
    (folder / "demo.png").write_text("mine")
    assert main(["demo", "--out", "."]) == 0
    out = capsys.readouterr().out
    model, naive = map(float, re.findall(r"([\d.]+) ppm", out))
    assert model < naive / 2
    assert "the comparison" in out
    assert imread(folder / "demo-2.png").std() > 0
    assert (folder / "demo.png").read_text() == "mine"
