"""iTransformer (Liu et al., 2024). The axis letters are explained in `dpr.models`."""

from torch import Tensor, nn

from dpr.common.checks import check_counts
from dpr.models.dropout import Dropout
from dpr.models.encoder import EncoderLayer
from dpr.models.parts import check_window, normalise


class ITransformer(nn.Module):
    """Forecast with a Transformer whose tokens are whole channels: [B, lookback, C] -> [B, horizon, C].

    No weight belongs to one channel, so C may differ from `num_channels`. Time grows with C squared.

    Args:
        d_model: the features of a channel.
        hidden: the MLP's hidden size.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        num_channels: int,
        *,
        d_model: int = 256,
        num_layers: int = 2,
        num_heads: int = 8,
        hidden: int = 256,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        check_counts(lookback=lookback, horizon=horizon, num_channels=num_channels, num_layers=num_layers)
        self.lookback, self.horizon, self.num_channels = lookback, horizon, num_channels
        self.d_model = d_model
        self.encoder = nn.Sequential(
            *(EncoderLayer(d_model, num_heads, hidden, dropout, nn.LayerNorm) for _ in range(num_layers))
        )
        self.embed = nn.Linear(lookback, d_model)
        self.dropout = Dropout(dropout)
        self.head = nn.Linear(d_model, horizon)

    def forward(self, x: Tensor) -> Tensor:
        check_window(x, self.lookback)
        series, mean, std = normalise(x.transpose(1, 2).contiguous())  # [B, C, L]
        tokens = self.encoder(self.dropout(self.embed(series)))  # [B, C, d]
        return (self.head(tokens) * std + mean).transpose(1, 2)
