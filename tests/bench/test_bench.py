import json
import types

import pytest
import torch

from dpr.bench import compare, report, timing, verify
from dpr.bench.baselines import FORMS
from dpr.bench.cases import Case, standard_cases
from dpr.bench.ridge import RidgeCase
from dpr.cli import main
from dpr_kernels import fused_dpr, sparse_ridge_solve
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
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"masked": True, "top_k": 2}, {"step": True, "masked": True}], ids=str
)
def test_the_baselines_compute_the_op(form, options):
    arguments = Case(3, 9, 20, (1, 4, 7), **options).arguments(CPU)
    assert max(verify.errors(FORMS[form], arguments).values()) < 1e-5


def test_the_check_adds_up_its_chunks(monkeypatch):
    monkeypatch.setattr(verify, "_CHUNK_ELEMENTS", 400)
    assert (
        max(verify.errors(fused_dpr, Case(7, 9, 20, masked=True, step=True).arguments(CPU)).values()) < 1e-5
    )


def test_the_check_leaves_out_near_ties_and_still_sees_wrong_routing():
    arguments = Case(40, 9, 20, top_k=2, dtype="bfloat16").arguments(CPU)
    assert verify.errors(compare.autocast(torch.bfloat16, CPU)(FORMS["Conv1d"]), arguments)["y"] < 1e-2
    assert verify.errors(lambda **call: fused_dpr(**call | {"top_k": 3}), arguments)["y"] > 5e-2


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_kernel_is_not_timed(monkeypatch, capsys, factor):
    backward = cpu.backward

    def wrong(*arguments):
        backward(*arguments)
        arguments[-1][-4].mul_(factor)  # the centroids' gradient

    monkeypatch.setattr(cpu, "backward", wrong)
    monkeypatch.setattr(compare, "median_seconds", lambda *_: pytest.fail("timed"))
    assert main(SMALL) == 1
    assert "fused_dpr (cpu) is wrong: grad centroids" in capsys.readouterr().err


def test_a_baseline_is_not_judged_on_its_half_precision_sums(monkeypatch):
    monkeypatch.setattr(compare, "_multiplies_natively", lambda *_: True)
    arguments = Case(17, 6, 17, (8, 11), 6, "bfloat16").arguments(CPU)
    ops, worst = compare.checked_contenders(arguments, ["auto"], compiled=False)
    assert worst["eager, Conv1d"] < 5e-2 < max(verify.errors(ops["eager, Conv1d"], arguments).values())


def test_contenders_take_turns():
    order = []
    timing.median_seconds({name: lambda name=name: order.append(name) for name in "ab"}, CPU, 0)
    assert "".join(order) == "aaabbb" + "aabb" * 10


def test_slow_contenders_take_fewer_turns(monkeypatch):
    order = []
    monkeypatch.setattr(timing, "_cpu_timer", lambda call: call() or 2.0)
    timing.median_seconds({name: lambda name=name: order.append(name) for name in "ab"}, CPU, 0)
    assert "".join(order) == "ab" + "ab" * 3


def test_speed_up_is_over_the_best_of_pytorchs_forms(scripted_times, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda **_: lambda form: form)
    case = Case(2, 5, 64)
    rows = compare.measure(case, CPU, compare.Ceiling("peak", "FLOP/s", 1e9)).rows
    assert [row.speed_up["forward"] for row in rows] == pytest.approx([2, 1 / 2, 2 / 3, 1])
    assert rows[0].ceiling_share["forward"] == pytest.approx(case.flops(False) / 1e6)


def test_flops_of_the_headline_token():
    assert Case(1, 12, 256).flops(backward=False) == 12 * 2 * (2560 + 32768 + 512 + 2048 + 256)


def test_work_that_folds_away_earns_no_flops():
    assert Case(1, 1, 256).flops(backward=False) == 2 * (16384 + 512 + 2048 + 256)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_json_holds_the_users_case(scripted_times, capsys, dtype):
    flags = ["--causal", "--transposed", "--frozen", "--masked", "--top-k", "2", "--step"]
    assert main([*SMALL, "--kernels", "2,5", "--patterns", "3", *flags, "--dtype", dtype, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    (result,) = found["results"]
    assert list(result["case"].values()) == [
        3,
        9,
        64,
        [2, 5],
        3,
        dtype,
        True,
        True,
        True,
        None,
        True,
        2,
        True,
    ]
    assert result["rows"][0]["contender"] == "fused_dpr (cpu)"
    assert found["machine"]["torch"] == torch.__version__


@pytest.mark.parametrize(
    ("option", "saved"), [([], 0.25), (["--dtype", "bfloat16"], 0.5), (["--autocast", "bfloat16"], 0.25)]
)
def test_what_is_saved_for_backward(scripted_times, capsys, option, saved):
    assert main([*SMALL, *option, "--json"]) == 0
    fused, eager, _ = json.loads(capsys.readouterr().out)["results"][0]["rows"]
    assert fused["saved_for_backward"] == saved < eager["saved_for_backward"]


@pytest.mark.parametrize("shape", [(27584, 12, 256), (224, 12, 256), (32, 192, 512)], ids=str)
def test_a_gpus_standard_cases_have_each_shape_in_each_precision(monkeypatch, shape):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    wanted = {Case(*shape), Case(*shape, dtype="bfloat16"), Case(*shape, autocast="bfloat16")}
    assert wanted <= set(standard_cases(torch.device("cuda")))


@pytest.mark.parametrize(("host", "device"), [(2e-4, 1e-5), (1e-5, 2e-4)], ids=["host", "device"])
def test_calls_made_back_to_back_take_the_slower_of_host_and_device(monkeypatch, host, device):
    clock = types.SimpleNamespace(host=0.0, device=0.0)

    def queue_a_kernel():
        clock.host += host
        clock.device = max(clock.device, clock.host) + device

    def synchronize(_):
        clock.host = max(clock.host, clock.device)

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.host))
    monkeypatch.setattr(torch.cpu, "synchronize", synchronize)
    assert timing.back_to_back_seconds(queue_a_kernel, CPU) == pytest.approx(2e-4, rel=0.01)


def test_a_gpus_table_has_the_wall_clock_times(scripted_times, monkeypatch):
    monkeypatch.setattr(compare, "back_to_back_seconds", lambda *_: 7e-3 if torch.is_grad_enabled() else 5e-3)
    case = Case(2, 5, 16)
    arguments = case.arguments(CPU)
    ops, worst = compare.checked_contenders(arguments, ["auto"], compiled=False)
    rows = compare.race(ops, worst, arguments, torch.device("cuda"), 0, {})
    lines = report.table(compare.Result(case, None, rows)).splitlines()
    assert lines[4].split() == ["back", "to", "back", "5.000", "7.000"]


def test_json_lines_keep_the_cases_before_a_failure(scripted_times, monkeypatch, capsys):
    forward = cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda x, *rest: forward(x if len(x) == 3 else -x, *rest))
    assert main([*SMALL, "--shape", "4x9x64", "--json-lines"]) == 1
    assert json.loads(capsys.readouterr().out)["case"]["sequences"] == 3


def test_the_table(scripted_times, capsys):
    assert main(SMALL) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("3 x 9 x 64, kernels (3, 7)")
    assert lines[3].split()[:4] == ["fused_dpr", "(cpu)", "1.000", "3.00x"]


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


RIDGE = ["bench", "--op", "ridge", "--device", "cpu", "--shape", "9x5x3", "--no-compile"]


@pytest.mark.parametrize("binding", [True, False])
def test_the_solvers_cases_are_what_they_say(binding):
    arguments = RidgeCase(20, 6, 2, binding).arguments(CPU)
    used = (sparse_ridge_solve(**arguments | {"k": 6}) > 0).sum(1)
    assert used.tolist() == [6 if binding else 2] * 20


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_solver_is_checked_and_timed_against_both_baselines(scripted_times, capsys, dtype):
    assert main([*RIDGE, "--dtype", dtype, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [list(r["case"].values()) for r in results] == [[9, 5, 3, b, dtype] for b in (True, False)]
    assert {row["contender"]: row["speed_up"]["forward"] for row in results[0]["rows"]} == pytest.approx(
        {"sparse_ridge_solve (cpu)": 3, "eager, solve_ex": 3 / 4, "eager, elimination": 1}
    )


def test_a_gradient_of_zeros_is_judged_by_the_absolute_error():
    assert verify.relative_error(torch.full((4,), 0.25), torch.zeros(4)) == 0.5


def test_a_wrong_solver_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr("dpr_kernels.ridge.cpu.backward", lambda *call: [g.zero_() for g in call[-1][:2]])
    monkeypatch.setattr(compare, "median_seconds", lambda *_: pytest.fail("timed"))
    assert main(RIDGE) == 1
    assert "sparse_ridge_solve (cpu) is wrong: grad gram" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ([*RIDGE, "--causal"], "--causal is for --op dpr"),
        ([*RIDGE, "--dtype", "float16"], "float32 or float64"),
        (["bench", "--op", "ridge", "--shape", "862x64x5"], "past the limit"),
        ([*SMALL, "--dtype", "float64"], "is for --op ridge"),
        ([*SMALL, "--seed", "1"], "--seed is for --sweep"),
        (["bench", "--sweep", "--causal"], "--causal cannot be given with --sweep"),
    ],
)
def test_an_option_that_does_not_suit_the_op_is_named(capsys, command, cause):
    assert main(command) != 0
    assert cause in capsys.readouterr().err
