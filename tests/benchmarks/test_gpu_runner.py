import importlib
import json
import os
import time
import types
from unittest import mock

import pytest
import torch

from benchmarks.kernels.gpu import __main__ as make_gpu
from benchmarks.kernels.gpu import exercise, plan, precompile, training
from benchmarks.kernels.gpu.runner import BENCHMARK, CHECK, WARM_UP, Part, Runner, Stage
from dpr.bench import compare
from dpr.bench.cases import standard_cases
from dpr.cli import main as dpr
from dpr_kernels.dpr import cpu

H100 = plan.Machine((9, 0), 16, True)
HANG = "exec sleep 600"


def shell(name, code, kind=CHECK, seconds=60, environment=None):
    return Part(name, kind, seconds, ["sh", "-c", code], environment)


class Calls:
    """Calls of the runner that share a results file. `log(word)` is a command, and `logged` what has run."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "results.json"

    def __call__(self, *stages, seconds=600, setting="a card"):
        (self.folder / "log").write_text("")
        runner = Runner(self.path, {"gpu": setting}, seconds, workers=2)
        runner.run(lambda: stages)
        self.parts = json.loads(self.path.read_text())["parts"]
        self.statuses = {name: result["status"] for name, result in self.parts.items()}
        self.logged = (self.folder / "log").read_text().split()
        return make_gpu.conclude(runner)

    def log(self, word):
        return f"echo {word} >> '{self.folder}/log'"

    def logging(self, name, then="true", **options):
        return shell(name, f"{self.log(name)}; {then}", **options)


@pytest.fixture
def call(tmp_path):
    return Calls(tmp_path)


def test_a_part_that_fails_crashes_or_is_missing_stops_no_other(call, capsys):
    parts = [
        shell("fails", "echo the cause >&2; exit 1"),
        shell("crashes", "kill -9 $$", BENCHMARK),
        Part("missing", CHECK, 60, ["no-such-program"]),
        shell("reports", """echo "{\\"n\\": $N}"; echo done""", environment={"N": "3"}),
    ]
    assert call(Stage([], parts)) == 1
    assert list(call.statuses.values()) == ["failed", "failed", "failed", "passed"]
    assert call.parts["fails"]["errors"] == ["the cause"]
    assert "no-such-program" in call.parts["missing"]["errors"][0]
    assert call.parts["reports"]["output"] == [{"n": 3}, "done"]
    assert "Failed: fails; crashes; missing" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "exit_status"), [(CHECK, 1), (BENCHMARK, 0)])
def test_a_part_that_hangs_is_ended_and_fails_only_a_check(call, capsys, kind, exit_status):
    assert call(Stage([], [shell("hangs", HANG, kind, seconds=0.1), shell("next", "true")])) == exit_status
    assert call.statuses == {"hangs": "timed out", "next": "passed"}
    assert f"{'Failed' if exit_status else 'Out of time'}: hangs" in capsys.readouterr().out


def test_a_parts_own_processes_end_with_it(call, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    call(Stage([], [shell("leaves a child", f"exec > '{pipe}'; sleep 600 &")]))
    os.set_blocking(reader, True)
    with open(reader) as file:
        assert file.read() == ""  # returns once no writer is left


def test_compilations_run_side_by_side_before_the_parts_and_each_result_is_saved_at_once(call, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # neither end opens until the other does
    compilations = [shell("writes", f"echo > '{pipe}'", WARM_UP), shell("reads", f"cat '{pipe}'", WARM_UP)]
    assert call(Stage(compilations, [shell("looks", f"grep -c '\"passed\"' '{call.path}'")])) == 0
    assert call.parts["looks"]["output"] == ["2"]


def test_a_failed_warm_up_fails_nothing_but_a_failed_build_does(call):
    assert call(Stage([shell("warm-up", "false", WARM_UP)], [shell("a", "true")])) == 0
    assert call(Stage([shell("build", "false")], [shell("b", "true")])) == 1
    assert call(Stage([shell("build", "true")], [shell("b", "true")])) == 0


@pytest.fixture
def time_runs_out(monkeypatch, tmp_path):
    """A command that hangs, once it has moved the clock past the call's end but within its own limit."""
    late = tmp_path / "late"
    clock = types.SimpleNamespace(monotonic=lambda: 30 * late.exists(), sleep=time.sleep)
    monkeypatch.setattr("benchmarks.kernels.gpu.runner.time", clock)
    return f"[ -e '{late}' ] || {{ touch '{late}'; {HANG}; }}"


def test_a_second_call_goes_on_where_the_first_stopped(call, time_runs_out, capsys):
    build = call.logging("build")
    slow = call.logging("slow", f"""echo '{{"case": 1}}'; {time_runs_out}""", kind=BENCHMARK)
    stages = (
        Stage([build, call.logging("warm-up", kind=WARM_UP)], [call.logging("first")]),
        Stage([build], [slow, call.logging("last")]),
    )
    assert call(*stages, seconds=20) == 0
    assert sorted(call.logged) == ["build", "first", "slow", "warm-up"]
    assert call.parts["slow"]["output"] == [{"case": 1}]
    assert "Left for the next call: slow; last" in capsys.readouterr().out

    assert call(*stages) == 0
    assert call.logged == ["build", "slow", "last"]
    assert set(call.statuses.values()) == {"passed"}
    assert "Everything passed" in capsys.readouterr().out

    assert (call(*stages), call.logged) == (0, [])


def test_an_earlier_failure_is_repeated_last_and_stands_until_it_passes(call, tmp_path):
    fails = call.logging("fails", f"test -e '{tmp_path}/mended'")
    assert call(Stage([], [fails])) == 1
    assert call.logged == ["fails"]
    stage = Stage([], [fails, call.logging("new")])
    assert call(stage, seconds=0) == 1
    (tmp_path / "mended").touch()
    assert call(stage) == 0
    assert call.logged == ["new", "fails"]


def test_no_result_is_reused_for_another_command_card_or_version(call):
    call(Stage([], [call.logging("part")]))
    changed = Stage([], [call.logging("part", "true again")])
    call(changed)
    assert call.logged == ["part"]
    call(changed, setting="another")
    assert call.logged == ["part"]


def planned(machine=H100, failed=()):
    stages = list(plan.stages(machine, lambda name: name in failed))
    return stages, {part.name: part for stage in stages for part in stage.parts}


def test_the_checks_come_first_and_then_the_headline_timings():
    stages, parts = planned()
    assert list(parts)[:6] == [
        "check triton",
        "check cuda",
        "bench --dtype bfloat16",
        "bench --autocast bfloat16",
        "bench --dtype float32",
        "kernel shares",
    ]
    for job in ("contract", "memcheck", "racecheck", "training"):
        assert {f"{job} triton", f"{job} cuda"} <= set(parts)
    assert len(parts) == sum(len(stage.parts) for stage in stages)
    assert not any(stage.side_by_side and part.kind == BENCHMARK for stage in stages for part in stage.parts)


@pytest.mark.parametrize(("failed", "sound"), [("triton", "cuda"), ("cuda", "triton")])
def test_a_back_end_that_fails_its_check_is_tested_but_not_timed(failed, sound):
    _, parts = planned(failed=[f"check {failed}"])
    assert {f"contract {failed}", f"memcheck {failed}"} <= set(parts)
    commands = [" ".join(part.command[1:]) for part in parts.values() if part.kind == BENCHMARK]
    assert commands
    assert all(sound in command and failed not in command for command in commands)


def test_after_a_failed_build_no_stale_module_is_tested_or_timed():
    stages, _ = planned(failed=["build"])
    assert not any("cuda" in " ".join(part.command[1:]) for stage in stages[1:] for part in stage.parts)


def test_a_card_that_triton_does_not_support_gets_only_cuda_and_fp16():
    stages, _ = planned(plan.Machine((7, 5), 4, False))
    words = " ".join(
        " ".join(part.command[1:]) for stage in stages for part in (*stage.compilations, *stage.parts)
    )
    assert "bfloat16" not in words
    assert "--backend=triton" not in words


def test_every_standard_case_is_timed_and_was_compiled_beforehand(monkeypatch):
    timed = []

    def measure(case, *_, **__):
        timed.append(case)
        return compare.Result(case, None, [])

    monkeypatch.setattr(compare, "measure", measure)
    monkeypatch.setattr(compare, "measure_ceiling", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (9, 0))
    stages, parts = planned()
    for part in parts.values():
        if any(word.startswith("--shape") for word in part.command):
            assert dpr([*part.command[3:], "--device=cpu"]) == 0
    assert timed == standard_cases(torch.device("cuda"))
    compiled = {part.name for stage in stages for part in stage.compilations}
    assert {f"{label} for {case}" for case in timed for label in plan.BASELINES} <= compiled


@pytest.mark.parametrize(
    ("module", "fields"),
    [
        ("dpr", '{"sequences": 2, "length": 3, "channels": 8}'),
        ("ridge", '{"problems": 2, "experts": 3, "k": 2}'),
    ],
)
def test_a_warm_up_runs_every_pass_and_keeps_no_tuning(module, fields, monkeypatch, tmp_path):
    kernels, passes = importlib.import_module(f"dpr_kernels.{module}.cpu"), mock.Mock()
    for name in ("forward", "backward"):
        monkeypatch.setattr(kernels, name, getattr(passes, name))
    monkeypatch.setattr(precompile, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "ab").mkdir()
    for name in ("kernel.py", "kernel.best_config"):
        (tmp_path / "ab" / name).touch()
    precompile.main("cpu", fields)
    assert [name for name, *_ in passes.mock_calls] == ["forward", "backward", "forward"]
    assert [path.name for path in (tmp_path / "ab").iterdir()] == ["kernel.py"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="would run it")
def test_without_a_gpu_it_says_so():
    with pytest.raises(SystemExit, match="needs a GPU"):
        make_gpu.main()


@pytest.mark.parametrize(("options", "calls"), [([], 20), (["--only=19"], 1)])
def test_the_sanitizers_program_runs(capsys, options, calls):
    exercise.main(["cpu", *options])
    assert capsys.readouterr().out == f"{calls} calls ran on cpu\n"


def test_training_follows_the_reference(capsys):
    assert training.main(["cpu", "--channels"]) == 0
    assert json.loads(capsys.readouterr().out)["gap_to_reference"] < training.TOLERANCE


def test_training_shows_a_wrong_gradient(monkeypatch):
    backward = cpu.backward

    def wrong(*arguments):
        backward(*arguments)
        arguments[-1][-6].neg_()  # proj_weight's gradient

    monkeypatch.setattr(cpu, "backward", wrong)
    assert training.main(["cpu", "--channels"]) == 1
