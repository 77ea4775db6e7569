"""The axes of what enters a head, written as in einops: "B C (L d)".

B windows, C channels, L steps or patches, d features. Brackets join axes into one, slowest first,
and "..." stands for any number of further axes.
"""

import re

import torch
from torch import Tensor

from dpr.common.tracing import is_tracing

_ALIASES = str.maketrans("NPTD", "CLLd")  # other libraries write N for channels, and P or T for tokens


class Layout:
    """Finds the sequences [..., L, d] in a tensor. Without an L, the channels are the tokens."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"layout is {text!r}, but should be a string such as 'B L d'")
        compact = re.sub(r"[\s,\[\]]", "", text).upper().translate(_ALIASES).replace("...", ".")
        self.text = text
        self.groups = [joined or lone for joined, lone in re.findall(r"\((\w+)\)|(.)", compact)]
        self.axes = "".join(self.groups)
        joined = [group for group in self.groups if len(group) > 1]
        if set(self.axes) - set("BCLd.") or len(set(self.axes)) < len(self.axes) or "d" not in self.axes:
            raise ValueError(
                f"layout is {text!r}, but should name d (features) and any of B (windows), C (channels) and "
                "L (steps or patches), each once, as 'B L d', 'B C d L' and 'B C (L d)' do"
            )
        self.token = "L" if "L" in self.axes else "C" if "C" in self.axes else ""
        if any(set(group) not in ({"B", "C"}, {"d", self.token}) for group in joined):
            raise ValueError(f"layout is {text!r}, but may join only B with C, or the tokens with d")
        if self.token == "C" and ("BC" in joined or "CB" in joined):
            self.token = ""  # a convolution along this axis would cross from one window into the next
        # The rest is worked out once, as a small layer's call is mostly Python.
        self.dims = {  # of each axis, counted from the end unless "..." follows it
            axis: index if "." in self.groups[index:] else index - len(self.groups)
            for index, group in enumerate(self.groups)
            for axis in group
        }
        self._open = "." in self.groups  # the number of axes is not fixed
        self._group = self.groups[self.dims["d"]]  # "d", or d joined with the tokens
        self._apart = self._group == "d" and bool(self.token)  # tokens and features each have an axis
        self._source = (self.dims[self.token], self.dims["d"]) if self._apart else (self.dims["d"],)
        self._target = (-2, -1) if self._apart else (-1,)

    def check(self, x: Tensor) -> None:
        fits = x.dim() >= len(self.groups) - 1 if self._open else x.dim() == len(self.groups)
        if not fits:
            raise ValueError(f"the head got shape {list(x.shape)}, which does not fit layout {self.text!r}")

    def to_sequences(self, x: Tensor, width: int) -> Tensor:
        """Return a view of x as [..., L, width]."""
        self.check(x)
        group, size = self._group, x.shape[self._source[-1]]
        fits = size == width if group == "d" else size % width == 0
        if not fits:
            raise ValueError(
                f"the head got shape {list(x.shape)}, which does not fit layout {self.text!r} with "
                f"d = {width}: pass the right layout= and d_model="
            )
        if self._source != self._target:
            x = x.movedim(self._source, self._target)
        if self._apart:
            return x
        return x.unflatten(-1, (-1, width)) if group[-1] == "d" else x.unflatten(-1, (width, -1)).mT

    def from_sequences(self, y: Tensor, like: Tensor) -> Tensor:
        """Undo `to_sequences(like)`, and restore its strides, which decide how a matrix product rounds."""
        if not self._apart:
            y = (y if self._group[-1] == "d" else y.mT).flatten(-2)
        if self._source != self._target:
            y = y.movedim(self._target, self._source)
        if y.stride() == like.stride() or (not like.is_contiguous() and _overlaps(like)):
            return y
        if is_tracing():  # which would keep these strides for every other shape
            return torch.empty_like(like).copy_(y)
        return y.new_empty_strided(like.shape, like.stride()).copy_(y)


def _overlaps(x: Tensor) -> bool:
    """Whether elements may share memory, as those of an expanded or unfolded tensor do."""
    axes = [(size, stride) for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    for i, (_, stride) in enumerate(axes):
        inner = [(n - 1) * step for j, (n, step) in enumerate(axes) if j != i and step <= stride]
        if stride <= sum(inner):
            return True
    return False
