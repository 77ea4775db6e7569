"""The Transformer encoder of PatchTST and ITransformer."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from dpr.common.checks import check_counts, check_range
from dpr.models.dropout import Dropout


class EncoderLayer(nn.Module):
    """[..., tokens, d] -> the same: self-attention, then an MLP, each added back and then normalised.

    `nn.TransformerEncoderLayer` has no choice of norm, and rounds differently with and without gradients.
    """

    def __init__(
        self, d_model: int, num_heads: int, hidden: int, dropout: float, norm: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        check_counts(d_model=d_model, num_heads=num_heads, hidden=hidden)
        check_range(0, 1, dropout=dropout)
        if d_model % num_heads:
            raise ValueError(f"d_model is {d_model}, but should be a multiple of num_heads = {num_heads}")
        self.num_heads = num_heads
        self.qkv, self.mix = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)
        self.mlp = nn.Sequential(
            nn.Linear(d_model, hidden), nn.GELU(), Dropout(dropout), nn.Linear(hidden, d_model)
        )
        self.attention_norm, self.mlp_norm = norm(d_model), norm(d_model)
        self.dropout = Dropout(dropout)

    def forward(self, h: Tensor) -> Tensor:
        qkv = self.qkv(h.flatten(0, -3)).unflatten(-1, (3, self.num_heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()  # each [sequences, heads, tokens, d / heads]
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(h.shape)
        h = self.attention_norm(h + self.dropout(self.mix(attended)))
        return self.mlp_norm(h + self.dropout(self.mlp(h)))
