import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dpr.cli import main
from dpr.pcr import galaxy_dataset


def least_squares_mse(series, lookback, horizon):
    windows = np.lib.stride_tricks.sliding_window_view(series, lookback + horizon, axis=0)[::11]
    windows = np.ascontiguousarray(windows).reshape(-1, lookback + horizon)
    moments = (windows.T @ windows).astype(float) / len(windows)
    past, cross = moments[:lookback, :lookback], moments[:lookback, lookback:]
    return (moments.diagonal()[lookback:].sum() - (cross * np.linalg.solve(past, cross)).sum()) / horizon


@pytest.mark.parametrize(
    ("separation", "channels", "lookback", "horizon"), [(1, 8, 96, 96), (0.66, 6, 60, 30), (0, 4, 80, 10)]
)
def test_exact_errors_match_least_squares_on_a_long_sample(separation, channels, lookback, horizon):
    series = galaxy_dataset.generate(separation, channels, 200_000)
    exact = galaxy_dataset.exact_errors(separation, channels, lookback, horizon)
    specific = np.mean([least_squares_mse(column, lookback, horizon) for column in series.T])
    assert least_squares_mse(series, lookback, horizon) == pytest.approx(exact["shared_mse"], rel=0.01)
    assert specific == pytest.approx(exact["specific_mse"], rel=0.01)


def test_channels_that_are_alike_gain_nothing_from_maps_of_their_own():
    for errors in (galaxy_dataset.exact_errors(0), galaxy_dataset.exact_errors(1, channels=1)):
        assert errors["shared_mse"] == pytest.approx(errors["specific_mse"])


def test_the_variance_is_one_from_the_first_row():
    assert galaxy_dataset.generate(0.5, 20_000, 100).var(axis=1) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["g.csv", "new/g.csv.gz"])
def test_the_command_writes_the_series_and_prints_the_errors(tmp_path, capsys, name):
    flags = "galaxy --separation 0.5 --channels 5 --steps 50 --seed 3 --horizon 12 --out"
    assert main([*flags.split(), str(tmp_path / name)]) == 0
    assert json.loads(capsys.readouterr().out).items() >= galaxy_dataset.exact_errors(0.5, 5, 96, 12).items()
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / name), galaxy_dataset.generate(0.5, 5, 50, 3), atol=5.1e-5
    )
    assert list((tmp_path / name).parent.iterdir()) == [tmp_path / name]
    assert not np.array_equal(galaxy_dataset.generate(0.5, 5, 50, 3), galaxy_dataset.generate(0.5, 5, 50, 4))


@pytest.mark.parametrize("shape", [(1, 1), (70_000, 1), (2, 70_000)], ids=str)
def test_the_file_spells_each_value_as_python_does(shape):
    series = 3 * np.random.default_rng(0).standard_normal(shape, np.float32)
    _, *lines = b"".join(galaxy_dataset.as_csv(series)).decode().splitlines()
    assert lines == [",".join(f"{value:z.4f}" for value in row) for row in series.tolist()]


def test_the_command_overwrites_only_when_asked(tmp_path):
    out = tmp_path / "g.csv"
    out.write_text("mine")
    command = ["galaxy", "--separation", "1", "--steps", "3", "--out", str(out)]
    assert main(command) == 1
    assert out.read_text() == "mine"
    assert main([*command, "--overwrite"]) == 0
    assert out.read_text().startswith("c0,c1,")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--separation 1.5", "separation"),
        ("--separation nan", "separation"),
        ("--separation 1 --channels 0", "channels"),
        ("--separation 1 --seed -1", "seed"),
        ("--separation 1 --steps 1000000000", "values"),
        ("--separation 1 --lookback 100000", "lookback"),
        ("--separation 1 --out g.parquet", "is written as CSV"),
    ],
)
def test_the_command_names_a_bad_option_and_writes_nothing(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert main(["galaxy", "--out", "g.csv", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_the_command_does_not_load_torch(tmp_path):
    code = "import sys, dpr.cli; sys.exit(dpr.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    options = ["--separation", "1", "--channels", "4", "--steps", "700", "--out", tmp_path / "galaxy.csv"]
    subprocess.run([sys.executable, "-c", code, "galaxy", *options], check=True, capture_output=True)
