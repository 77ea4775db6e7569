"""DPRNet: patches, an MLP, DPR and a linear head. The axis letters are explained in `dpr.models`."""

from typing import Any

from torch import Tensor, nn

from dpr.common.checks import check_counts, check_range
from dpr.layer import DPR
from dpr.models.dropout import Dropout
from dpr.models.parts import PatchEmbedding, RevIN, check_window


class Block(nn.Module):
    """z = h + MLP(LN(h)), then DPR(LN(z)), with z added back if `residual`."""

    def __init__(self, d_model: int, hidden: int, dropout: float, residual: bool, dpr: nn.Module) -> None:
        super().__init__()
        self.residual = residual
        self.mlp = nn.Sequential(
            nn.LayerNorm(d_model),
            nn.Linear(d_model, hidden),
            nn.GELU(),
            Dropout(dropout),
            nn.Linear(hidden, d_model),
        )
        self.norm = nn.LayerNorm(d_model)
        self.dpr = dpr

    def forward(self, h: Tensor) -> Tensor:
        z = h + self.mlp(h)
        recalibrated = self.dpr(self.norm(z))
        return z + recalibrated if self.residual else recalibrated


class DPRNet(nn.Module):
    """Forecast each channel from its own past: [B, lookback, C] -> [B, horizon, C].

    The default sizes are the paper's.

    Args:
        d_model: the features of a patch.
        num_blocks: the depth of the stack.
        expansion: the MLP's hidden size, as a multiple of `d_model`.
        dropout: after the embedding and after each MLP's GELU. The default gave the lowest validation MSE
            on ETTh1, and cost up to 2.8% of MAE on small data sets.
        residual: a block returns z + DPR(LN(z)), as in the paper. The default is DPR(LN(z)), as in its
            authors' code, which did better on validation data.
        use_dpr: False leaves the DPR layers out and changes nothing else.
        backend: as for `fused_dpr`.
        layer_options: passed to each `DPR`, such as `num_patterns`, `kernel_sizes`, `tau` and `gamma`.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        num_channels: int,
        *,
        d_model: int = 256,
        num_blocks: int = 1,
        patch_length: int = 16,
        stride: int = 8,
        expansion: int = 2,
        dropout: float = 0.1,
        residual: bool = False,
        use_dpr: bool = True,
        backend: str = "auto",
        **layer_options: Any,
    ) -> None:
        super().__init__()
        check_counts(lookback=lookback, horizon=horizon, num_channels=num_channels)
        check_counts(num_blocks=num_blocks, expansion=expansion)
        check_range(0, 1, dropout=dropout)
        self.lookback, self.horizon, self.num_channels = lookback, horizon, num_channels
        self.revin = RevIN(num_channels)
        self.embed = PatchEmbedding(lookback, patch_length, stride, d_model)
        self.dropout = Dropout(dropout)
        self.blocks = nn.Sequential()
        for _ in range(num_blocks):
            # Built even when left out, so that one seed gives the other weights the same values either way.
            dpr = DPR(d_model, backend=backend, **layer_options)
            recalibration = dpr if use_dpr else nn.Identity()
            self.blocks.append(Block(d_model, expansion * d_model, dropout, residual, recalibration))
        self.head = nn.Linear(self.embed.num_patches * d_model, horizon)

    def add_channels(self, count: int) -> None:
        """Take `count` more channels, after the present ones."""
        self.revin.add_channels(count)
        self.num_channels += count

    def forward(self, x: Tensor) -> Tensor:
        check_window(x, self.lookback, self.num_channels)
        series, statistics = self.revin(x.transpose(1, 2).contiguous())  # [B, C, L]
        tokens = self.blocks(self.dropout(self.embed(series)))  # [B, C, P, d]
        forecast = self.head(tokens.flatten(2))  # [B, C, H]
        return self.revin.restore(forecast, statistics).transpose(1, 2)
