"""The modules whose call says which tokens are padding, so that a layer after one can be told too."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from dpr.hosts.module_paths import class_keys

# A module's library and class, and its argument that holds the mask.
_MASKS = {
    ("chronos", "Chronos2Encoder"): "attention_mask",
    ("chronos", "Chronos2EncoderBlock"): "attention_mask",
    ("chronos", "TimeSelfAttention"): "attention_mask",
    ("torch", "TransformerDecoder"): "tgt_key_padding_mask",
    ("torch", "TransformerDecoderLayer"): "tgt_key_padding_mask",
    ("torch", "TransformerEncoder"): "src_key_padding_mask",
    ("torch", "TransformerEncoderLayer"): "src_key_padding_mask",
    ("transformers", "T5Block"): "attention_mask",
    ("transformers", "T5LayerSelfAttention"): "attention_mask",
    ("transformers", "T5Stack"): "attention_mask",
}
_LOWEST_REAL_BIAS = -1e3  # an additive mask hides a token with -1e4, -1e9, the dtype's minimum or -inf


class Padding(NamedTuple):
    name: str
    position: int

    def real_tokens(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Bool [B, L], from the arguments of one call."""
        mask = args[self.position] if self.position < len(args) else kwargs.get(self.name)
        if mask is None:
            return None
        if self.name != "attention_mask":
            return mask > _LOWEST_REAL_BIAS if mask.is_floating_point() else ~mask
        if mask.dim() == 2:
            return mask != 0
        keys = mask[:, 0, -1]  # even under a causal mask, the last query sees every real token
        return keys > _LOWEST_REAL_BIAS if keys.is_floating_point() else keys


def padding_of(module: nn.Module) -> Padding | None:
    module = getattr(module, "original_module", module)  # inside peft's wrapper for `modules_to_save`
    name = next((_MASKS[key] for key in class_keys(module) if key in _MASKS), None)
    names = list(inspect.signature(module.forward).parameters) if name else []
    return Padding(name, names.index(name)) if name in names else None
