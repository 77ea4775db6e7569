import torch

import dpr_kernels
from dpr.cli import main
from dpr_kernels.dpr import cpu


def test_it_names_versions_and_why_a_back_end_is_unavailable(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output
    for name, status in dpr_kernels.backends().items():
        assert f"{name:13}{'available' if status else 'unavailable'}: {status.detail}" in output


def test_check_covers_every_available_back_end(capsys):
    assert main(["info", "--check"]) == 0
    lines = capsys.readouterr().out.splitlines()
    available = [name for name, status in dpr_kernels.backends().items() if status]
    assert [line.split()[:2] for line in lines if "float32   ok" in line] == [
        [name, op] for name in available for op in ("fused_dpr", "sparse_ridge_solve")
    ]


def test_check_fails_on_a_wrong_kernel_and_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "forward", lambda x, mask, params, sizes, options, y, *_: y.copy_(x))
    monkeypatch.setattr("dpr_kernels.ridge.cpu.forward", lambda problems, w: w.fill_(1 / w.shape[1]))
    monkeypatch.setattr(
        dpr_kernels,
        "backends",
        lambda: dict.fromkeys(["cpu", "reference"], dpr_kernels.Availability(True, "")),
    )
    assert main(["info", "--check"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAILED: it is wrong: y is off") == 5
    assert output.count(" ok, ") == 5
