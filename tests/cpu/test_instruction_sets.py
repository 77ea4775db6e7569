import importlib

import pytest
import torch


@pytest.mark.parametrize(
    ("torchs", "ours"), [("AVX2", "avx2"), ("DEFAULT", "baseline"), ("SVE256", "baseline")]
)
def test_the_kernels_follow_torchs_instruction_set(monkeypatch, torchs, ours):
    from dpr_kernels.runtime import cpu

    monkeypatch.setattr(cpu, "instruction_set", cpu.instruction_set)  # to have it put back
    monkeypatch.setattr(cpu.kernels, "instruction_sets", lambda: ["avx512", "avx2", "baseline"])
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: torchs)
    assert importlib.reload(cpu).instruction_set == ours
