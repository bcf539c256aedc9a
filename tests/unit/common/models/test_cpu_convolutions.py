from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import conv2d
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ucda.common.models.cpu_convolutions import FastCpuConvolutions
from ucda.common.models.winograd import convolve_3x3

SIDES = st.integers(1, 14)
COUNTS = st.integers(1, 3)


def assert_same_values_and_gradients(actual, expected, inputs):
    output_gradient = torch.randn_like(expected)
    gradients = (torch.autograd.grad(result, inputs, output_gradient) for result in (actual, expected))
    for actual_part, expected_part in [(actual, expected), *zip(*gradients, strict=True)]:
        assert_close(actual_part, expected_part, rtol=0, atol=1e-4 * max(1, expected_part.abs().max().item()))


def create_layer(kernel_size=3, **options):
    return nn.Conv2d(64, 64, kernel_size, **options).to(memory_format=torch.channels_last)


def count_flops(layer, planes):
    with FlopCounterMode(display=False) as counter:
        layer(planes)
    return counter.get_total_flops()


@settings(max_examples=30)
@given(COUNTS, COUNTS, COUNTS, SIDES, SIDES)
def test_winograd_equals_direct_convolution(batch_size, in_channels, out_channels, height, width):
    torch.manual_seed(0)
    shapes = [(batch_size, in_channels, height, width), (out_channels, in_channels, 3, 3), (out_channels,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_same_values_and_gradients(convolve_3x3(*inputs), conv2d(*inputs, padding=1), inputs)


@settings(max_examples=30)
@given(COUNTS, SIDES, SIDES, st.integers(1, 20))
def test_inference_in_chunks_equals_direct_convolution(batch_size, height, width, chunk_tiles):
    torch.manual_seed(0)
    planes = torch.randn(batch_size, 2, height, width)
    kernel = torch.randn(3, 2, 3, 3)
    with torch.no_grad(), patch("ucda.common.models.winograd._CHUNK_TILES", chunk_tiles):
        assert_close(convolve_3x3(planes, kernel, None), conv2d(planes, kernel, padding=1), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"padding": 1, "bias": False},
        {"padding": 1, "padding_mode": "reflect"},
        {"padding": 1, "stride": 2},
        {"padding": 1, "groups": 2},
        {"padding": 0},
        {"padding": "same"},
        {"padding": 2, "dilation": 2},
        {"padding": 6, "dilation": 6},
        {"padding": 24, "dilation": 24},
        {"padding": (1, 2), "dilation": (1, 2)},
        {"padding": 4, "dilation": 2, "groups": 64, "kernel_size": 5},
        {"padding": 1, "kernel_size": (1, 3)},
        {"padding": 1, "kernel_size": 2},
        {"padding": 1, "dtype": torch.float64},
    ],
    ids=str,
)
def test_every_layer_keeps_its_results(options):
    torch.manual_seed(0)
    layer = create_layer(**options)
    planes = torch.randn(2, 64, 25, 31, dtype=layer.weight.dtype, requires_grad=True)
    with FastCpuConvolutions():
        actual = layer(planes)
    assert_same_values_and_gradients(actual.relu_(), layer(planes) * (actual > 0), [planes, layer.weight])


@pytest.mark.parametrize("dilation", [1, 2])
def test_wide_layer_needs_under_a_third_of_the_multiplications(dilation):
    layer = create_layer(padding=dilation, dilation=dilation)
    planes = torch.randn(1, 64, 32, 32)
    direct_count = count_flops(layer, planes)
    with FastCpuConvolutions():
        assert count_flops(layer, planes) < direct_count / 3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_model_with_gradient_checkpointing_trains(use_reentrant):
    layer = create_layer(padding=1)
    planes = torch.randn(1, 64, 32, 32, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(planes).sum(), planes)
    with FastCpuConvolutions():
        result = checkpoint(layer, planes, use_reentrant=use_reentrant)
    result.sum().backward()
    assert_close(planes.grad, expected)


def test_autocast_and_a_contiguous_model_keep_their_output_format():
    planes = torch.randn(1, 64, 32, 32)
    with FastCpuConvolutions():
        assert nn.Conv2d(64, 64, 3, padding=1)(planes).is_contiguous()
        with torch.autocast("cpu"):
            assert create_layer(padding=1)(planes).dtype == torch.bfloat16


def test_training_works_after_inference_mode():
    layer = create_layer(padding=1)
    planes = torch.randn(1, 64, 36, 44)
    with FastCpuConvolutions():
        with torch.inference_mode():
            expected = layer(planes)
        result = layer(planes)
    result.sum().backward()
    assert_close(result, expected)
    assert layer.weight.grad.any()
