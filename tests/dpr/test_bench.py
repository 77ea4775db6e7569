import json

import pytest
import torch

from dpr.bench import compare, timing, verify
from dpr.bench.baselines import FORMS
from dpr.bench.cases import Case
from dpr.cli import main
from dpr_kernels import fused_dpr
from dpr_kernels.dpr import cpu

CPU = torch.device("cpu")
SMALL = ["bench", "--device", "cpu", "--shape", "3x9x64", "--no-compile"]


@pytest.fixture
def scripted_times(monkeypatch):
    """The first contender takes 1 ms, the second 4 ms, the rest 2 ms and up."""

    def times(calls, device, seconds):
        for call in calls.values():
            call()
        return dict(zip(calls, (1e-3, 4e-3, 3e-3, 2e-3), strict=False))

    monkeypatch.setattr(compare, "median_seconds", times)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("causal", [False, True])
def test_the_baselines_compute_the_op(form, causal):
    arguments = Case(3, 9, 20, (1, 4, 7), causal=causal).arguments(CPU)
    assert max(verify.errors(FORMS[form], arguments).values()) < 1e-5


def test_the_check_adds_up_its_chunks(monkeypatch):
    monkeypatch.setattr(verify, "_CHUNK_ELEMENTS", 400)
    assert max(verify.errors(fused_dpr, Case(7, 9, 20).arguments(CPU)).values()) < 1e-5


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_kernel_is_not_timed(monkeypatch, capsys, factor):
    backward = cpu.backward

    def wrong(*arguments):
        backward(*arguments)
        arguments[-1].centroids.mul_(factor)

    monkeypatch.setattr(cpu, "backward", wrong)
    monkeypatch.setattr(compare, "median_seconds", lambda *_: pytest.fail("timed"))
    assert main(SMALL) == 1
    assert "fused_dpr (cpu) is wrong: grad centroids" in capsys.readouterr().err


def test_contenders_take_turns():
    order = []
    timing.median_seconds({name: lambda name=name: order.append(name) for name in "ab"}, CPU, 0)
    assert "".join(order) == "aaabbb" + "aabb" * 10


def test_speed_up_is_over_the_best_of_pytorchs_forms(scripted_times, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda form, **_: form)
    case = Case(2, 5, 64)
    rows = compare.measure(case, CPU, compare.Ceiling("peak", "FLOP/s", 1e9)).rows
    assert [row.speed_up["forward"] for row in rows] == pytest.approx([2, 1 / 2, 2 / 3, 1])
    assert rows[0].ceiling_share["forward"] == pytest.approx(case.flops(False) / 1e6)


def test_flops_of_the_headline_token():
    assert Case(1, 1, 256).flops(backward=False) == 2 * (2560 + 32768 + 512 + 2048 + 256)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_json_holds_the_users_case(scripted_times, capsys, dtype):
    assert main([*SMALL, "--kernels", "2,5", "--patterns", "3", "--causal", "--dtype", dtype, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (result,) = report["results"]
    assert list(result["case"].values()) == [3, 9, 64, [2, 5], 3, dtype, True]
    fused, eager = result["rows"]
    assert fused["contender"] == "fused_dpr (cpu)"
    assert fused["saved_for_backward"] == (0.25 if dtype == "float32" else 0.5) < eager["saved_for_backward"]
    assert report["machine"]["torch"] == torch.__version__


def test_the_table(scripted_times, capsys):
    assert main(SMALL) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("3 x 9 x 64, kernels (3, 7)")
    assert lines[3].split()[:4] == ["fused_dpr", "(cpu)", "1.000", "4.00x"]


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--shape", "12x256", "three sizes"),
        ("--shape", "0x12x256", "positive"),
        ("--shape", "99999x9999x256", "limit"),
        ("--shape", "1x1x100000", "limit"),
        ("--kernels", "3,wide", "positive"),
        ("--kernels", "9999", "limit"),
        ("--patterns", "-1", "positive"),
        ("--patterns", "9999999", "limit"),
    ],
)
def test_a_bad_option_is_named(capsys, option, value, cause):
    with pytest.raises(SystemExit):
        main(["bench", option, value])
    error = capsys.readouterr().err
    assert option in error
    assert cause in error
