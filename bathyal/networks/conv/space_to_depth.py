"""Space-to-depth: a strided first convolution as an unstrided one over blocks of pixels.

Tensor cores need many channels. A 4x4 block of a four-frame stack has 64, and a pixel has 4.
"""

import torch
from torch import Tensor, nn

from bathyal.networks.inputs import Pixels

_WORD_BYTES = 8


def convolve_blocks(x: Pixels, layer: nn.Conv2d, dtype: torch.dtype) -> Tensor:
    """Apply `layer` to the centred and scaled images. Its stride must divide its kernel size."""
    side = layer.stride[0]
    assert layer.bias is not None
    weight = (_split_into_blocks(layer.weight.permute(0, 2, 3, 1), side) * x.scale).to(dtype)
    images = x.get_cached_form(_make_centred_blocks, side, dtype).permute(0, 3, 1, 2)
    return torch.conv2d(images, weight.permute(0, 3, 1, 2), layer.bias.to(dtype))


def _make_centred_blocks(x: Pixels, side: int, dtype: torch.dtype) -> Tensor:
    raw = _split_into_blocks(x.raw, side)
    return torch.sub(
        raw, _split_into_blocks(x.centre, side), out=torch.empty_like(raw, dtype=dtype)
    )


def _split_into_blocks(images: Tensor, side: int) -> Tensor:
    """[B, H, W, C] -> [B, H / side, W / side, side * side * C], dropping remainder pixels."""
    image_count, height, width, channels = images.shape
    rows, columns, run_length = height // side, width // side, side * channels
    lines = images[:, : rows * side, : columns * side].reshape(
        image_count, rows, side, columns, run_length
    )
    if (
        images.dtype == torch.uint8
        and not run_length % _WORD_BYTES
        and not width * channels % _WORD_BYTES
    ):
        lines = lines.view(torch.int64)  # an eighth as many elements to move
    blocks = lines.transpose(2, 3).reshape(image_count, rows, columns, -1)
    return blocks if blocks.dtype == images.dtype else blocks.view(images.dtype)
