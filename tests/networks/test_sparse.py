"""The sparse and space-to-depth convolutions, compared with torch's dense layers."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bathyal.accel.threads import use_torch_threads
from bathyal.networks.conv import sparse
from bathyal.networks.conv.space_to_depth import convolve_blocks
from bathyal.networks.inputs import Pixels, convert_to_floats
from bathyal.networks.torsos import _make_convolutional_torso

SHAPES = [(84, 84, 4), (36, 39, 3), (47, 41, 1)]


def make_pixels(image_count, shape, changed_fraction, seed=0):
    rng = np.random.default_rng(seed)
    noise = rng.integers(256, size=(1 + image_count, *shape), dtype=np.uint8)
    images = np.where(rng.random((image_count, *shape)) < changed_fraction, noise[1:], noise[0])
    images[0, -1, -1, -1] += 1  # the very last byte
    centre = torch.tensor(rng.uniform(0, 255, (1, *shape)), dtype=torch.float32)
    return Pixels(torch.from_numpy(images), centre, torch.tensor(1 / 100))


def make_seeded_torso(name, shape):
    torch.manual_seed(0)
    return _make_convolutional_torso(name, (shape[2], *shape[:2]))


@settings(max_examples=30)
@given(
    name=st.sampled_from(["nature", "small"]),
    shape=st.sampled_from(SHAPES),
    image_count=st.sampled_from([8, 9, 15]),
    changed_fraction=st.sampled_from([0, 0.001, 0.01]),
    thread_count=st.integers(1, 3),
    seed=st.integers(0, 999),
)
def test_sparse_values_and_gradients_match_dense_layers(
    name, shape, image_count, changed_fraction, thread_count, seed
):
    torso, x = (
        make_seeded_torso(name, shape),
        make_pixels(image_count, shape, changed_fraction, seed),
    )
    with use_torch_threads(thread_count):
        features = sparse.convolve_changes(x, torso[:6:2], bf16=False)
        output_gradient = torch.randn_like(features)
        actual = torch.autograd.grad(features, list(torso.parameters())[:6], output_gradient)
        assert torch.get_num_threads() == thread_count
    dense = convert_to_floats(x).double()
    for layer in list(torso.double())[:7]:
        dense = layer(dense)
    torch.testing.assert_close(features, dense.float(), atol=1e-5, rtol=1e-4)
    expected = torch.autograd.grad(dense, list(torso.parameters())[:6], output_gradient.double())
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        # Rounding can flip a ReLU.
        assert (actual_gradient - expected_gradient).norm() < 5e-3 * expected_gradient.norm()


@pytest.mark.parametrize(
    ("name", "image_count", "changed_fraction"),
    [("nature", 8, 0.5), ("nature", 1, 0), ("tiny", 8, 0)],
)
def test_torso_falls_back_to_dense_layers_where_sparse_is_slower(
    name, image_count, changed_fraction
):
    torso, x = (
        make_seeded_torso(name, SHAPES[0]),
        make_pixels(image_count, SHAPES[0], changed_fraction),
    )
    convolutions = [layer for layer in torso if isinstance(layer, torch.nn.Conv2d)]
    assert sparse.convolve_changes(x, convolutions, bf16=False) is None
    assert torch.equal(torso(x), torso(convert_to_floats(x)))


def test_nan_weight_propagates_to_the_features():
    torso = make_seeded_torso("small", SHAPES[0])
    torso[0].weight.data[0, 0, 0, 0] = torch.nan
    assert torso(make_pixels(8, SHAPES[0], 0.001)).isnan().any(1).all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["nature", "tiny"])
def test_space_to_depth_convolution_matches_strided_convolution(name, shape):
    layer, x = make_seeded_torso(name, shape)[0], make_pixels(3, shape, 1)
    results = convolve_blocks(x, layer, torch.float32), layer(convert_to_floats(x))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(y.square().mean(), [*layer.parameters()]) for y in results)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
