"""Keep padding out of a layer that follows a block: pass it the block's mask, or refuse a padded batch."""

import inspect
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dpr.common.messages import argument, listed
from dpr.hosts.module_paths import class_keys, modules_along

# A block's library and class, and its mask as `attach_dpr(mask=...)` would name it.
_KNOWN_MASKS = {
    ("chronos", "Chronos2Encoder"): "attention_mask",
    ("chronos", "Chronos2EncoderBlock"): "attention_mask",
    ("chronos", "TimeSelfAttention"): "attention_mask",
    ("torch", "TransformerDecoder"): "~tgt_key_padding_mask",
    ("torch", "TransformerDecoderLayer"): "~tgt_key_padding_mask",
    ("torch", "TransformerEncoder"): "~src_key_padding_mask",
    ("torch", "TransformerEncoderLayer"): "~src_key_padding_mask",
    ("transformers", "T5Block"): "attention_mask",
    ("transformers", "T5LayerSelfAttention"): "attention_mask",
    ("transformers", "T5Stack"): "attention_mask",
}
_LOWEST_REAL_BIAS = -1e3  # an additive mask hides a token with -1e4, -1e9, the dtype's minimum or -inf
_MASK_NAME = re.compile(r"mask|pad|valid|(^|_)(lens|lengths|seqlens)$")


class Padding(NamedTuple):
    """The argument in which a block gets its mask."""

    name: str
    position: int
    marks_padding: bool | None = None  # pickles that lack this field hold only the known masks

    def real_tokens(self, args: tuple[Any, ...], kwargs: dict[str, Any], shape: torch.Size) -> Tensor | None:
        """A bool mask of the tokens' shape, [B, ..., L], from the arguments of one call."""
        given = args[self.position] if self.position < len(args) else kwargs.get(self.name)
        if given is None:
            return None
        mask = given
        if mask.dim() > 2 and mask.shape != shape:
            # [B, ..., queries, keys]. Even under a causal mask, the last query sees every real token.
            mask = mask.flatten(1, -2)[:, -1]
        if mask.shape[-1] != shape[-1] or (mask.dim() > 1 and mask.shape[0] not in (1, shape[0])):
            raise ValueError(
                f"the mask {self.name!r} has shape {list(given.shape)}, but the tokens have {list(shape)}"
            )
        while mask.dim() < len(shape):
            mask = mask.unsqueeze(-2)
        return self._is_real(mask).expand(shape)

    def _is_real(self, mask: Tensor) -> Tensor:
        marks_padding = self.name != "attention_mask" if self.marks_padding is None else self.marks_padding
        real = mask == 0 if marks_padding else mask != 0
        if not mask.is_floating_point():
            return real
        # Floats are either zeros and ones, or a bias that is added to the attention scores.
        holds_flags = (mask >= 0).all() & (mask == 1).any()
        return torch.where(holds_flags, real, mask > _LOWEST_REAL_BIAS)


def padding_of(block: nn.Module, path: str, mask: str | None) -> Padding | None:
    """Find the argument that `mask` names, or else the block's known one."""
    names = _parameter_names(block)
    if mask is None:
        known = (_KNOWN_MASKS[key] for key in class_keys(_original(block)) if key in _KNOWN_MASKS)
        mask = next(known, "")
        if mask.removeprefix("~") not in names:  # a subclass may have another signature
            return None
    name = mask.removeprefix("~")
    if name not in names:
        raise ValueError(f"{argument('mask')} is {mask!r}, but {path!r} takes only {listed(names)}")
    return Padding(name, names.index(name), marks_padding=mask.startswith("~"))


class PaddingGuard:
    """A forward pre-hook that raises if its module gets a mask that the layer after `block_path` does not."""

    def __init__(self, module: nn.Module, block_path: str, is_block: bool) -> None:
        self.names, self.block_path, self.is_block = _parameter_names(module), block_path, is_block

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(self.names, args, strict=False)) | kwargs
        for name, value in arguments.items():
            if isinstance(value, Tensor) and _MASK_NAME.search(name) and _may_hide_tokens(value):
                raise ValueError(self._message(module, name))

    def _message(self, module: nn.Module, name: str) -> str:
        if self.is_block:
            cure = (
                f"{argument('mask', name)} if it is true at real tokens, "
                f"{argument('mask', '~' + name)} if it is true at padding"
            )
        else:
            cure = f"{argument('after')} naming a module that gets the mask"
        return (
            f"{type(module).__name__} got {name!r}, which may mark padding that the layer after "
            f"{self.block_path!r} would convolve: attach with {cure}, {argument('mask', False)} if it marks "
            f"no padding, or {argument('kernel_sizes', (1,))}"
        )


def guards_for(owner: nn.Module, path: str) -> dict[nn.Module, PaddingGuard]:
    """Guard the block, and the innermost module around it whose signature has a mask."""
    *around, block = modules_along(owner, path)
    guards = {block: PaddingGuard(block, path, is_block=True)}
    if not _takes_mask(block):
        for module in reversed(around):
            if _takes_mask(module):
                guards[module] = PaddingGuard(module, path, is_block=False)
                break
    return guards


def _may_hide_tokens(mask: Tensor) -> bool:
    """Whatever its convention, a mask hides no token if it is the same everywhere, or merely causal."""
    differs = mask != mask.flatten()[:1]
    if not differs.any():  # breaks a graph: to compile or export a whole one, give attach_dpr its mask=
        return False
    is_square = mask.dim() > 1 and mask.shape[-1] == mask.shape[-2]
    return not (is_square and torch.equal(differs, torch.ones_like(differs).triu(1)))


def _takes_mask(module: nn.Module) -> bool:
    return any(_MASK_NAME.search(name) for name in _parameter_names(module))


def _parameter_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(_original(module).forward).parameters)


def _original(module: nn.Module) -> nn.Module:
    """Look inside peft's wrapper for `modules_to_save`."""
    return getattr(module, "original_module", module)
