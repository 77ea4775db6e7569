import re
from pathlib import Path

import torch


def test_the_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.S)
    names = {}
    exec(code, names)
    assert torch.equal(names["y"], names["x"])
    assert names["layer"].gamma.grad.abs() > 0
