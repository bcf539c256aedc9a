"""Trainable bottleneck adapters between the blocks of a frozen transformer."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm


class Adapter(nn.Module):
    """A residual bottleneck on a block's output. It is zero-initialised, so it starts as the identity."""

    def __init__(self, channel_count: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Linear(channel_count, rank)
        self.up = nn.Linear(rank, channel_count, bias=False)
        nn.init.zeros_(self.up.weight)

    def adapt_output(self, block: nn.Module, inputs: object, tokens: Tensor) -> Tensor:
        """Return `tokens` (..., C) plus the adapter's output. This is a forward hook of `block`."""
        return tokens + self.up(gelu(self.down(layer_norm(tokens, tokens.shape[-1:]))))


def attach_adapters(blocks: Iterable[nn.Module], channel_count: int, rank: int) -> nn.ModuleList:
    """Add an adapter to each block as a forward hook, which keeps any model's code and state-dict keys."""
    adapters = nn.ModuleList()
    for block in blocks:
        adapter = Adapter(channel_count, rank)
        adapters.append(adapter)
        block.register_forward_hook(adapter.adapt_output)
    return adapters
