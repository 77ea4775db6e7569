import csv
import gzip
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.image import imread

from dpr import Forecaster
from dpr.cli import COMMANDS, main
from dpr.cli.csv_output import as_csv
from dpr.forecaster import run_format
from dpr.training.learner import Learner

DRAWN = ["fit", "data.csv", "--horizon", "6", "--lookback", "24", "--epochs", "1", "--out", "runs/first"]
DRAWN += ["--model", "dprnet"]
FIT = [*DRAWN, "--no-plots"]
PREDICT = ["predict", "runs/first", "data.csv"]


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


def printed_by(arguments, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    return capsys.readouterr().out


def test_the_version_is_the_installed_one(monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.version", lambda name: f"of {name}")
    assert printed_by(["--version"], capsys) == "dpr-kernels of dpr-kernels\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_each_option_of_a_command_and_no_other(command, capsys):
    def flags(text):
        return set(re.findall(r"--\w[\w-]*", text))

    docs = Path(__file__).parents[2] / "docs"
    _, *parts = re.split(r"^## (.*)", (docs / "cli.md").read_text(), flags=re.MULTILINE)
    section = dict(zip(parts[::2], parts[1::2], strict=True))[f"`dpr {command}`"]
    options = flags(printed_by([command, "--help"], capsys).partition("\n\n")[0])  # the usage lines
    pages = re.findall(r"\[[^]]*options]\((\w+\.md)", section)
    assert flags(section) <= options
    assert options <= flags(section + "".join((docs / page).read_text() for page in pages))


def test_fit_writes_a_run_with_the_options_given(folder, capsys):
    options = ["--protocol", "paper", "--seed", "3", "--d-model", "8", "--backend", "reference"]
    options += ["--learning-rate", "0.01", "--batch-size", "50", "--option", "kernel_sizes=[1,3]"]
    assert main([*FIT, *options]) == 0
    metrics = json.loads((folder / "runs/first/metrics.json").read_text())
    assert (metrics["backend"], metrics["test"]["windows"], len(metrics["epochs"])) == ("reference", 51, 1)
    loaded = Forecaster.load("runs/first")
    assert (loaded.seed, loaded.model_options["d_model"], loaded.columns) == (3, 8, ["load", "price"])
    assert (loaded.recipe.learning_rate, loaded.recipe.batch_size) == (0.01, 50)
    assert loaded.network.blocks[0].dpr.kernel_sizes == (1, 3)
    out, err = capsys.readouterr()
    assert "Read 400 rows (step 1 hour) and 2 channels" in err
    assert f"MSE {metrics['test']['mse']:.4f}" in out
    assert re.search(f"last value +MSE {metrics['baselines']['last_value']['mse']:.4f}", out)
    assert f"80% held {metrics['intervals']['coverage']['80']:.1f}%" in out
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
        ([*FIT, "--horizon", "0"], "--horizon is 0"),
        ([*FIT, "--horizon", "500"], "has 400 rows"),
        ([*FIT, "--horizon", "9" * 30], "horizon is 999"),
        ([*FIT, "--d-model", "9" * 30], "--d-model is 999"),
        ([*FIT, "--model", "arima"], "model is 'arima'"),
        ([*FIT, "--model", "dlinear", "--d-model", "8"], "has no option 'd_model'"),
        ([*FIT, "--model", "dlinear", "--adapter"], "DLinear"),
        ([*FIT, "--adapter"], "already has DPR"),
        ([*FIT, "--option", "stride=0.5"], ": stride is 0.5"),
        ([*FIT, "--option", "tau=1e999"], "JSON"),
        ([*FIT, "--learning-rate", "-1"], "--learning-rate is -1"),
        ([*FIT, "--level", "0.8"], "should be a percentage"),
        ([*FIT, "--backtest", "data.csv", "--overwrite"], "is the table to learn from"),
        ([*FIT, "--lookback", "5001"], "the limit is 5,000"),
        (PREDICT, "runs/first is not a run"),
        (["predict", "runs/first", "other.csv", "--out", "data.csv"], "data.csv exists"),
        ([*PREDICT, "--out", "./data.csv", "--overwrite"], "is the table to forecast from"),
        ([*PREDICT, "--out", "next.png", "--plot", "next.png"], "is the plot's name too"),
        ([*PREDICT, "--out", ".", "--overwrite"], "is a folder"),
        ([*PREDICT, "--out", "data.csv/next.csv"], "data.csv is not a folder"),
        ([*PREDICT, "--out", "next.xlsx"], "is written as CSV"),
        (["demo", "--out", "data.csv"], "data.csv is not a folder"),
        ([*PREDICT, "--plot", "plot.txt"], "should end in"),
        ([*FIT, "--device", "gpu"], "--device is 'gpu'"),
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


def test_fit_leaves_its_pictures_and_a_failure_to_draw_loses_nothing(folder, monkeypatch, capsys):
    monkeypatch.setattr(Forecaster, "plot_training", lambda self: 1 / 0)
    assert main(DRAWN) == 0
    assert "training.png could not be drawn" in capsys.readouterr().err
    assert all(imread(folder / "runs/first" / name).std() > 0 for name in ("forecast.png", "routing.png"))
    assert Forecaster.load("runs/first").columns == ["load", "price"]


def test_resuming_after_a_kill_ends_where_an_unbroken_run_does(folder, monkeypatch, capsys):
    command, steps, step = [*FIT, "--epochs", "2", "--batch-size", "64"], [], Learner.step

    def count_or_die(*arguments):
        steps.append(1)
        if len(steps) == 6:  # in the second epoch of four steps
            raise KeyboardInterrupt
        return step(*arguments)

    assert main([*command, "--out", "unbroken"]) == 0
    monkeypatch.setattr(Learner, "step", count_or_die)
    assert main(command) == 130
    for refused, cause in [
        (command, "pass --resume"),
        (PREDICT, "unfinished"),
        ([*command, "--resume", "--seed", "1"], "other settings"),
    ]:
        assert main(refused) == 1
        assert cause in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    assert len(steps) == 6 + 4
    # The weights are named by their content, and the checkpoint is gone.
    assert sorted(os.listdir("runs/first")) == sorted(os.listdir("unbroken"))
    assert main([*command, "--resume"]) == 1
    assert "is finished" in capsys.readouterr().err


def test_overwrite_starts_again_from_a_damaged_checkpoint(capsys):
    run_format.checkpoint_in("runs/first").parent.mkdir(parents=True)
    run_format.checkpoint_in("runs/first").write_text("half of one")
    assert main([*FIT, "--resume"]) == 1
    assert "damaged" in capsys.readouterr().err
    assert main([*FIT, "--overwrite"]) == 0


def test_predict_prints_every_digit_with_the_time_first(folder, waves, capsys):
    waves.assign(load=1e12 + waves["price"], price=1e-9 * waves["price"]).to_csv("data.csv", index=False)
    assert main([*FIT, "--model", "itransformer", "--d-model", "8", "--adapter"]) == 0
    assert "itransformer + DPR" in capsys.readouterr().out
    assert main([*PREDICT, "--level", "80"]) == 0
    out, err = capsys.readouterr()
    printed = pd.read_csv(io.StringIO(out), index_col=0, dtype=str)
    expected = Forecaster.load("runs/first").predict("data.csv", level=80)
    assert out.startswith("date,load,load-lo-80,load-hi-80,price,")
    assert list(pd.to_datetime(printed.index)) == list(pd.date_range("2024-01-17 16:00", periods=6, freq="h"))
    assert (printed.map(float).to_numpy() == expected.to_numpy()).all()
    assert "80% held" in err

    assert main([*PREDICT, "--level=80", "--out=new/next.csv", "--plot=next.png", "--show=price"]) == 0
    assert main([*PREDICT, "--level=80", "--out=next.csv.gz"]) == 0
    assert (capsys.readouterr().out, (folder / "new/next.csv").read_text()) == ("", out)
    assert gzip.decompress((folder / "next.csv.gz").read_bytes()).decode() == out
    assert imread("next.png").std() > 0


def test_the_input_is_not_replaced_under_another_name(capsys):
    os.link("data.csv", "alias.csv")
    assert main([*PREDICT, "--out", "alias.csv", "--overwrite"]) == 1
    assert "is the table to forecast from" in capsys.readouterr().err


def test_predict_reads_a_file_as_fit_was_told_to(waves, capsys):
    waves.assign(load=waves["load"].mask(waves.index % 9 == 2, -200)).to_csv("data.csv", index=False)
    assert main([*FIT, "--missing=-200"]) == main(PREDICT) == 0
    out, err = capsys.readouterr()
    assert "were filled: 'load'" in err
    assert pd.read_csv(io.StringIO(out[out.index("date,") :]))["load"].between(900, 1100).all()


@pytest.mark.parametrize("command", [PREDICT, ["pcr", *PREDICT[1:], "--out", "runs/second", "--no-plots"]])
def test_a_value_replaced_in_a_later_file_is_reported_once(waves, capsys, command):
    assert main(FIT) == 0
    waves.assign(price=waves["price"].mask(waves.index == 360, -9999)).to_csv("data.csv", index=False)
    assert main(command) == 0
    assert capsys.readouterr().err.count("Took -9999") == 1


@pytest.mark.parametrize("long", [False, True])
def test_names_stay_text_in_a_forecast(waves, capsys, long):
    frame = waves.rename(columns={"load": "=1+1", "price": "\x1b[2Ja;@b"})
    if long:
        frame = frame.melt("date", var_name="unique_id", value_name="y")
        frame.loc[400:, "date"] += pd.Timedelta(days=100)
    frame.to_csv("data.csv", index=False)
    assert main([*FIT, "--model", "dlinear"]) == 0
    capsys.readouterr()
    assert main(PREDICT) == 0
    assert {"'=1+1", r"\x1b[2Ja;'@b"} <= set(re.split("[,\n]", capsys.readouterr().out))


def test_ordinary_names_are_written_as_they_came(waves):
    names = ["Prix\u00a0net", "東京\u3000店", "half\u200cspace", "Net\nsales", "two\r\nlines", "a\n=1+1"]
    table = pd.concat(waves[["date", "load"]][:40].assign(id=name) for name in names)
    table.to_parquet("data.parquet", index=False)
    assert main(["fit", "data.parquet", "--horizon=1", "--model=ets", "--no-plots", "--out=run"]) == 0
    assert main(["predict", "run", "data.parquet", "--out=next.csv"]) == 0
    expected = {*names[:-1], "a\n'=1+1"}
    assert set(pd.read_csv("next.csv")["id"]) == set(pd.read_csv("run/series.csv")["series"]) == expected


def test_fit_writes_a_backtest(waves):
    assert main([*FIT, "--model=dlinear", "--backtest=test.csv"]) == 0
    written = pd.read_csv("test.csv", parse_dates=["origin", "time"])
    pd.testing.assert_frame_equal(written, Forecaster.load("runs/first").backtest(waves), check_dtype=False)


@pytest.mark.parametrize("ids", [[], ["a,b", 'say "c"'], [-1, 2]], ids=str)
def test_a_printed_forecast_reads_back_the_same(ids):
    forecast = pd.DataFrame({"y": [1 / 3, -1e-300], "z": [None, 1e12 + 0.1]}, pd.Index([7, 8], name="step"))
    if ids:
        forecast.insert(0, "id", ids)
    header, *rows = csv.reader(io.StringIO(as_csv(forecast)))
    assert header == ["step", *forecast]
    assert [row[:-2] for row in rows] == [[str(7 + n), *map(str, ids[n : n + 1])] for n in range(2)]
    assert [[cell and float(cell) for cell in row[-2:]] for row in rows] == [
        [1 / 3, ""],
        [-1e-300, 1e12 + 0.1],
    ]


@pytest.mark.parametrize("command", [PREDICT, ["galaxy", "--separation=1", "--steps=2", "--out=g.csv"]])
def test_a_closed_pipe_is_no_error(command, monkeypatch, capsys):
    assert main([*FIT, "--model", "dlinear"]) == 0
    capsys.readouterr()
    read, write = os.pipe()
    os.close(read)
    with open(write, "w") as pipe, monkeypatch.context() as patch:  # closing flushes, as Python's exit does
        patch.setattr(sys, "stdout", pipe)
        assert main(command) == 0
    assert re.fullmatch("(Wrote 2 rows.*\n)?", capsys.readouterr().err)


def test_redirected_output_is_utf8_whatever_the_locale(waves, monkeypatch):
    waves.rename(columns={"load": "温度"}).to_csv("温度.csv", index=False)
    fit = ["fit", "温度.csv", *FIT[2:], "--model", "dlinear", "--out", "温度"]
    for command in (fit, ["predict", "温度", "温度.csv"], ["diagnose", "温度.csv"]):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert main(command) == 0
        assert "温度" in sys.stdout.buffer.getvalue().decode()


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
