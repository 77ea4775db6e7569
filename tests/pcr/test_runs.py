"""PCR through `Forecaster` and `dpr pcr`."""

import io
import json
import re

import pandas as pd
import pytest
import torch
from matplotlib.image import imread

from dpr import Forecaster
from dpr.cli import main
from dpr.models import MODELS
from dpr.pcr import ROUTINGS

pytestmark = pytest.mark.filterwarnings("ignore:Left out .new up., .new down.. a network forecasts only")
TINY = {"d_model": 8, "num_heads": 1, "num_layers": 1, "hidden": 8}
OPTIONS = {"dprnet": {"d_model": 8}, "patchtst": TINY, "itransformer": TINY}


@pytest.fixture(scope="module")
def cycles():
    """Noisy columns that repeat or flip every 6 rows, so no one map suits them all."""
    generator = torch.Generator().manual_seed(0)
    values, signs = torch.randn(600, 6, generator=generator), torch.tensor([1.0, -1.0]).repeat(3)
    for row in range(6, 600):
        values[row] = 0.9 * signs * values[row - 6] + 0.44 * values[row]
    return pd.DataFrame(100 + 5 * values.double().numpy(), columns=["a", "b", "c", "d", "new up", "new down"])


def fit(frame, model="dlinear", **options):
    forecaster = Forecaster(4, 12, model, model_options=OPTIONS.get(model), epochs=2, **options)
    return forecaster.fit(frame, progress=False)


@pytest.fixture(scope="module")
def frozen(cycles):
    return fit(cycles.iloc[:, :4])


@pytest.mark.parametrize(("model", "adapter"), [*((name, False) for name in MODELS), ("patchtst", True)])
def test_corrects_each_model_takes_new_columns_and_is_saved(cycles, tmp_path, model, adapter):
    first = fit(cycles.iloc[:, :4], model, adapter=adapter)
    before = first.predict(cycles)
    corrected = first.fit_pcr(cycles)
    assert corrected.metrics["frozen"] == first.metrics["test"]
    assert corrected.metrics["test"]["mse"] < 0.9 * first.metrics["test"]["mse"]
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(corrected.network.backbone.state_dict(), first.network.state_dict(), **exactly)
    assert first.predict(cycles).equals(before)

    wider = corrected.add_channels(cycles.iloc[:, ::-1])
    assert wider.columns == [*"abcd", "new down", "new up"]
    assert wider.expert_weights.loc[list("abcd")].equals(corrected.expert_weights)
    assert torch.equal(wider.network.correction.up, corrected.network.correction.up)
    if model != "itransformer":  # whose channels see each other
        pd.testing.assert_frame_equal(wider.predict(cycles)[list("abcd")], corrected.predict(cycles))

    wider.save(tmp_path)
    loaded = Forecaster.load(tmp_path)
    assert loaded.predict(cycles, level=50).equals(wider.predict(cycles, level=50))
    assert loaded.evaluate(cycles) == wider.metrics["test"]


def test_a_new_column_gets_the_experts_of_its_kind(frozen, cycles):
    favourite = frozen.fit_pcr(cycles, experts=2, k=1).add_channels(cycles).expert_weights.idxmax(axis=1)
    assert favourite["new up"] == favourite["a"] != favourite["new down"] == favourite["b"]


def test_the_test_rows_choose_nothing(frozen, cycles):
    changed = cycles.copy()
    changed.iloc[480:] *= -3
    one, other = (frozen.fit_pcr(frame).network.state_dict() for frame in (cycles, changed))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_a_jointly_trained_model_never_passes_for_the_frozen_one(frozen, cycles):
    joint = frozen.fit_pcr(cycles, rank=1, experts=1, joint=True, learning_rate=1e-2, epochs=2)
    assert joint.metrics["pcr"]["joint"]
    assert joint.metrics["frozen"] == frozen.metrics["test"]
    assert "without PCR" not in joint.add_channels(cycles).summary()
    with pytest.raises(ValueError, match="start from the run that it was made from"):
        joint.fit_pcr(cycles)


def test_a_second_fit_replaces_the_first(frozen, cycles):
    twice = frozen.fit_pcr(cycles, routing="global").fit_pcr(cycles)
    assert twice.predict(cycles).equals(frozen.fit_pcr(cycles).predict(cycles))
    assert twice.metrics["model"] == "dlinear + PCR"


@pytest.mark.parametrize(
    ("fitted_on", "corrected_on"),
    [((0, 600), (0, 400)), ((300, 600), (0, 600)), ((200, 600), (0, 400))],
    ids=["shorter", "older rows added", "as long but older"],
)
def test_a_table_whose_test_rows_were_trained_on_is_refused(cycles, fitted_on, corrected_on):
    dated = cycles.set_axis(pd.date_range("2020", periods=600))
    own, other = dated.iloc[slice(*fitted_on)], dated.iloc[slice(*corrected_on)]
    first = fit(own.iloc[:, :4])
    for score in (first.fit_pcr, first.fit_pcr(own).add_channels):
        with pytest.raises(ValueError, match="test rows of 'a', 'b', 'c', 'd' are not later"):
            score(other)


def test_rows_that_only_the_correction_learned_from_are_no_test_rows_until_it_is_replaced(cycles, tmp_path):
    first = fit(cycles.iloc[:400, :4])
    first.fit_pcr(cycles).save(tmp_path)
    corrected = Forecaster.load(tmp_path)
    with pytest.raises(ValueError, match="may have learned from the test rows"):
        corrected.evaluate(cycles[:400])
    again = corrected.fit_pcr(cycles[:400])
    assert again.evaluate(cycles[:400]) == first.fit_pcr(cycles[:400]).metrics["test"]


def test_the_model_without_pcr_is_scored_on_the_same_table(frozen, cycles):
    changed = cycles.copy()
    changed.iloc[-1] += 50
    metrics = frozen.fit_pcr(changed).metrics
    assert metrics["frozen"] == frozen.evaluate(changed) != frozen.metrics["test"]
    assert metrics["baselines"] == fit(changed.iloc[:, :4]).metrics["baselines"]

    metrics = frozen.fit_pcr(cycles).fit_pcr(cycles).metrics
    assert (metrics["frozen"], metrics["baselines"]) == (frozen.metrics["test"], frozen.metrics["baselines"])


def test_a_correction_that_changes_nothing_leaves_forecasts_and_intervals_as_they_were(cycles, tmp_path):
    # The columns swap their habits where the validation rows begin, so no correction helps there.
    frame = cycles.iloc[:, :2].copy()
    frame.iloc[420:] = cycles.iloc[420:, 1::-1].to_numpy()
    first = Forecaster(4, 12, epochs=1, model_options={"d_model": 8}).fit(frame, progress=False)
    corrected = first.fit_pcr(frame)
    assert "PCR changes nothing" in corrected.summary()
    corrected.save(tmp_path)
    for run in (corrected, Forecaster.load(tmp_path)):
        assert run.predict(frame, level=50).equals(first.predict(frame, level=50))


def test_a_corrected_run_keeps_its_level_and_what_was_left_out(cycles):
    frame = cycles[["a", "b"]].assign(late=cycles["c"][590:])
    metrics = Forecaster(4, 12, "dlinear", epochs=1).fit(frame, level=62.5).fit_pcr(frame).metrics
    assert metrics["data"]["left_out"] == ["late"]
    assert "62.5" in metrics["intervals"]["coverage"]


def test_columns_can_be_added_to_a_run_that_chose_some(cycles):
    corrected = Forecaster(4, 12, "dlinear", epochs=1).fit(cycles, columns=["a", "b"]).fit_pcr(cycles)
    assert corrected.add_channels(cycles).columns == list(cycles)
    assert corrected.add_channels(cycles, columns="new up").columns == ["a", "b", "new up"]


def test_series_can_be_added_to_a_long_table(cycles):
    long = cycles.set_axis(pd.date_range("2020", periods=600, name="ds")).reset_index()
    long = long.melt("ds", var_name="unique_id", value_name="y")
    forecast = fit(long[:1200]).fit_pcr(long[:1200]).add_channels(long).predict(long)
    expected = fit(cycles[["a", "b"]]).fit_pcr(cycles).add_channels(cycles).predict(cycles)
    assert forecast.pivot(columns="unique_id", values="y")[list(cycles)].to_numpy() == pytest.approx(
        expected.to_numpy()
    )


@pytest.fixture
def run(frozen, cycles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cycles.to_csv("data.csv", index=False)
    frozen.save("run")
    return ["pcr", "run", "data.csv", "--out", "corrected"]


def test_the_command_writes_a_run_that_predicts(run, tmp_path, capsys, cycles):
    assert main([*run, "--experts", "3", "--rank", "2", "--k", "1"]) == 0
    metrics = json.loads((tmp_path / "corrected/metrics.json").read_text())
    assert re.search(f"without PCR +MSE {metrics['frozen']['mse']:.4f}", capsys.readouterr().out)
    assert [sorted(metrics["pcr"]["weights"][name]) for name in "abcd"] == [[0, 0, 1]] * 4
    assert imread("corrected/experts.png").std() > 0

    assert main(["pcr", "corrected", "data.csv", "--add-channels", "--out", "wider", "--no-plots"]) == 0
    capsys.readouterr()
    assert main(["predict", "wider", "data.csv"]) == 0
    assert list(pd.read_csv(io.StringIO(capsys.readouterr().out), index_col=0)) == list(cycles)


def test_the_command_refuses_test_rows_that_were_trained_on(run, tmp_path, capsys, cycles):
    cycles[:400].to_csv("data.csv", index=False)
    assert main(run) == 1
    assert re.search("may have learned from the test rows.*fit a new run", capsys.readouterr().err)
    assert not (tmp_path / "corrected").exists()


@pytest.mark.parametrize("option", [*(f"--routing={name}" for name in ROUTINGS), "--joint"])
def test_every_routing_is_saved_whole(run, cycles, option):
    assert main([*run, option, "--no-plots"]) == 0
    loaded = Forecaster.load("corrected")
    assert loaded.evaluate(cycles) == pytest.approx(loaded.metrics["test"])
    assert loaded.metrics["pcr"]["routing"] in option or loaded.metrics["pcr"]["rounds"][-1]["joint"]
    assert ("trained further" in loaded.summary()) == loaded.metrics["pcr"]["joint"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--k", "5"], "--k is 5 and --experts is 4"),
        (["--routing", "best"], "routing is 'best', but should be one of"),
        (["--add-channels"], "has no experts yet"),
        (["--add-channels", "--rank", "2"], "takes no --rank"),
        (["--out", "run"], "is not empty"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(run, tmp_path, capsys, options, message):
    assert main([*run, *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "corrected").exists()
