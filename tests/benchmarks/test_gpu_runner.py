import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.kernels import gpu, training
from dpr_kernels.dpr import cpu


def script(name, code, share=1, environment=None):
    return gpu.Part(name, share, [sys.executable, "-c", code], environment)


def test_a_part_that_fails_crashes_or_is_missing_stops_no_other(tmp_path):
    parts = [
        script("fails", "raise SystemExit('the cause')"),
        script("crashes", "import os; os.kill(os.getpid(), 9)"),
        gpu.Part("missing", 1, ["no-such-program"]),
        script("reports", "import os; print('{\"n\": %s}' % os.environ['N'])", environment={"N": "3"}),
    ]
    path = tmp_path / "results.json"
    assert not gpu.run_parts(parts, 500, {"gpu": "a card"}, path)
    saved = json.loads(path.read_text())
    assert saved["machine"] == {"gpu": "a card"}
    assert [part["status"] for part in saved["parts"].values()] == ["failed", "failed", "failed", "passed"]
    assert saved["parts"]["fails"]["errors"] == ["the cause"]
    assert "no-such-program" in saved["parts"]["missing"]["errors"][0]
    assert saved["parts"]["reports"]["output"] == {"n": 3}
    assert gpu.run_parts(parts[-1:], 500, {}, path)


def test_a_part_that_hangs_is_ended():
    assert gpu.run_part(script("hangs", "import signal; signal.pause()"), 0.2)["status"] == "timed out"


def test_each_back_end_gets_every_part():
    names = [part.name for part in gpu.gpu_parts("9.0")]
    for backend in ("triton", "cuda"):
        for job in (
            "contract",
            "memcheck",
            "racecheck",
            "training",
            "bench half",
            "bench autocast",
            "bench float32",
        ):
            assert f"{job} {backend}" in names
    assert {"bench ridge", "sweep dpr", "sweep ridge"} <= set(names)


@pytest.mark.skipif(torch.cuda.is_available(), reason="would run it")
def test_without_a_gpu_it_says_so():
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu.main()


def test_the_sanitizers_program_runs():
    output = subprocess.check_output(
        gpu.python("benchmarks.kernels.exercise", "cpu"), cwd=gpu.ROOT, env=os.environ
    )
    assert output.strip() == b"20 calls ran on cpu"


def test_training_follows_the_reference(capsys):
    assert training.main(["cpu", "--channels"]) == 0
    assert json.loads(capsys.readouterr().out)["largest_gap_to_reference"] < training.TOLERANCE


def test_training_shows_a_wrong_gradient(monkeypatch):
    backward = cpu.backward

    def wrong(*arguments):
        backward(*arguments)
        arguments[-1].proj_weight.neg_()

    monkeypatch.setattr(cpu, "backward", wrong)
    assert training.main(["cpu", "--channels"]) == 1
