import json

import pytest
import torch

from dpr.bench import compare, sweep, sweep_cases
from dpr.bench.cases import Case
from dpr.bench.compare import PASSES, Result, Row
from dpr.cli import main

SWEEP = ["bench", "--device", "cpu", "--no-compile", "--sweep"]


@pytest.mark.parametrize("seed", range(20))
def test_a_sweep_reaches_both_ends_of_every_axis(seed):
    cases = sweep_cases.dpr_cases(seed, 24)

    def ends(values):
        return min(values), max(values)

    assert ends([case.channels for case in cases]) == (16, 2048)
    assert ends([case.length for case in cases]) == (1, 4096)
    assert ends([case.patterns for case in cases]) == (2, 32)
    assert ends([len(case.kernels) for case in cases]) == (1, 4)
    assert max(max(case.kernels) for case in cases) <= 15
    assert min(case.sequences for case in cases) == 1
    assert 0.99 * sweep_cases.MAX_BYTES < max(case.bytes for case in cases) <= sweep_cases.MAX_BYTES
    assert all(case.sequences == 1 or case.flops(backward=False) <= sweep_cases.MAX_FLOPS for case in cases)
    for axis in ("causal", "transposed", "frozen", "dtype", "masked", "top_k", "step"):
        assert len({getattr(case, axis) for case in cases}) == 2


@pytest.mark.parametrize("draw", [sweep_cases.dpr_cases, sweep_cases.ridge_cases])
def test_the_seed_decides_the_cases(draw):
    assert draw(1, 6) == draw(1, 6) != draw(2, 6)
    assert [len(draw(0, count)) for count in (1, 2, 3)] == [1, 2, 3]


@pytest.mark.parametrize("seed", range(5))
def test_the_solvers_cases_fit_the_baselines(seed):
    assert all(
        0 < case.problems * case.supports <= sweep_cases.MAX_SUPPORTS
        for case in sweep_cases.ridge_cases(seed, 24)
    )


def test_a_transposed_frozen_case_is_what_it_says():
    arguments = Case(2, 5, 16, transposed=True, frozen=True).arguments(torch.device("cpu"))
    assert arguments["x"].stride() == (80, 1, 5)
    assert list(compare.trainable(arguments)) == ["x"]


def result(case, gains, **probes):
    row = Row("fused", True, dict.fromkeys(PASSES, 1.0), dict(zip(PASSES, gains, strict=True)), None, 0, 0)
    return Result(case, None, [row], probes=probes)


def test_the_summary():
    results = [
        result(Case(8, 8, 16), (2, 8)),
        result(Case(1, 63, 16), (1, 1)),
        result(Case(8, 8, 16, dtype="bfloat16"), (0.5, 8)),
    ]
    figures = sweep.summarise(results)["fused"]
    assert [figure["cases"] for figure in figures.values()] == [3, 2, 1, 3]
    assert {name: figure["gain"] for name, figure in figures.items()} == pytest.approx(
        {
            "geometric mean": 2,
            "geometric mean, fp32": 2,
            "worst fp32 case of 64 tokens or more": 2,
            "worst case": 0.5,
        }
    )


@pytest.mark.parametrize(("frozen", "products"), [(False, 3), (True, 2)])
def test_the_time_that_pytorchs_products_lose_is_taken_from_the_gain(monkeypatch, frozen, products):
    monkeypatch.setattr(sweep, "median_seconds", lambda calls, *_: dict.fromkeys(calls, 1.5e-3))
    case = Case(2, 5, 16, frozen=frozen)
    a_product_a_millisecond = compare.Ceiling("peak", "FLOP/s", 2 * 10 * 32 * 16 * 1e3)
    gains = sweep._at_peak(case, result(case, (3, 5)), a_product_a_millisecond)
    assert list(gains.values()) == pytest.approx([2.5, 5 - 0.5 * products])


@pytest.fixture
def tiny_sweep(monkeypatch):
    def times(calls, device, seconds):
        for call in calls.values():
            call()
        return dict(zip(calls, (1e-3, 2e-3, 3e-3), strict=False))

    cases = [Case(2, 5, 16), Case(3, 4, 20, dtype="bfloat16", frozen=True), Case(1, 70, 16, transposed=True)]
    monkeypatch.setattr(sweep_cases, "dpr_cases", lambda *_: cases)
    monkeypatch.setattr(sweep_cases, "MAX_SUPPORTS", 100)
    monkeypatch.setattr(sweep, "_LARGE_BYTES", 0)
    monkeypatch.setattr(compare, "cpu_peak_flops", lambda: 1.0)
    for module in (compare, sweep):
        monkeypatch.setattr(module, "median_seconds", times)


@pytest.mark.parametrize("op", ["dpr", "ridge"])
def test_a_sweep_as_json(tiny_sweep, set_threads, capsys, op):
    set_threads(2)
    assert main([*SWEEP, "3", "--op", op, "--seed", "5", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert sorted(each["threads"] for each in report["results"]) == [1, 2, 2]
    assert torch.get_num_threads() == 2
    (summary,) = report["summary"].values()
    assert (report["seed"], summary["geometric mean"]["gain"]) == (5, pytest.approx(2))


def test_a_back_end_sits_out_the_cases_that_it_refuses(tiny_sweep, monkeypatch, capsys):
    def choose(x, backend, **_):
        if x.dtype is torch.bfloat16:
            raise RuntimeError("refused")

    monkeypatch.setattr(sweep, "backend_for", choose)
    assert main([*SWEEP, "3"]) == 0
    table = capsys.readouterr().out
    assert "2.00x  geometric mean (n = 2)" in table
    assert "bfloat16" not in table


def test_a_back_end_that_takes_no_case_says_why(tiny_sweep, capsys):
    assert main([*SWEEP, "3", "--backend", "cuda"]) == 1
    assert "cuda" in capsys.readouterr().err
