"""PatchTST (Nie et al., 2023). The axis letters are explained in `dpr.models`."""

import torch.nn.functional as F
from torch import Tensor, nn

from dpr.common.checks import check_counts
from dpr.models.dropout import Dropout
from dpr.models.encoder import EncoderLayer
from dpr.models.parts import PatchEmbedding, check_window, normalise


class TokenBatchNorm(nn.BatchNorm1d):
    """Batch normalisation of [..., d] over all its tokens."""

    def forward(self, h: Tensor) -> Tensor:
        tokens = h.flatten(0, -2)
        if self.training and tokens.shape[0] == 1:  # an epoch's last batch: one token has no variance
            statistics = self.running_mean, self.running_var
            return F.batch_norm(tokens, *statistics, self.weight, self.bias).view_as(h)
        return super().forward(tokens).view_as(h)


class PatchTST(nn.Module):
    """Forecast each channel with a Transformer over its patches: [B, lookback, C] -> [B, horizon, C].

    The default sizes are the paper's. All channels share the weights, so C may differ from `num_channels`.

    Args:
        d_model: the features of a patch.
        hidden: the MLP's hidden size.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        num_channels: int,
        *,
        d_model: int = 128,
        num_layers: int = 3,
        num_heads: int = 16,
        hidden: int = 256,
        patch_length: int = 16,
        stride: int = 8,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        check_counts(lookback=lookback, horizon=horizon, num_channels=num_channels, num_layers=num_layers)
        self.lookback, self.horizon, self.num_channels = lookback, horizon, num_channels
        self.d_model = d_model
        self.embed = PatchEmbedding(lookback, patch_length, stride, d_model, learned=True)
        self.encoder = nn.Sequential(
            *(EncoderLayer(d_model, num_heads, hidden, dropout, TokenBatchNorm) for _ in range(num_layers))
        )
        self.dropout = Dropout(dropout)
        self.head = nn.Linear(self.embed.num_patches * d_model, horizon)

    def forward(self, x: Tensor) -> Tensor:
        check_window(x, self.lookback)
        series, mean, std = normalise(x.transpose(1, 2).contiguous())  # [B, C, L]
        tokens = self.encoder(self.dropout(self.embed(series)))  # [B, C, P, d]
        return (self.head(tokens.flatten(2)) * std + mean).transpose(1, 2)
