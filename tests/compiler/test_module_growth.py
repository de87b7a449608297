"""A module grows in proportion to its model, whatever the layers do to dynamic extents."""

import pytest

import tilefit
from support import growing_models as models
from support.gpu import lavapipe
from support.models import as_list, assert_close, kernels, onnx_runtime


def checked(make, count, target="cpu", device=None):
    model, calls = make(count)
    module = tilefit.compile(model, target)
    function = tilefit.load(module, device)
    for inputs in calls:
        assert_close(as_list(function(*inputs)), onnx_runtime(model, inputs))
    return module


def launches(module):
    return [kernel.launches for kernel in kernels(module)]


@pytest.mark.slow
def test_a_hundred_shifts_have_the_kernels_of_a_fixed_shape():
    fixed = tilefit.compile(models.shifts(100)[0], shapes={"x": (2, 3, 37)})
    assert launches(checked(models.shifts, 100)) == launches(fixed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        models.padded_shifts,
        models.resamplings,
        models.pools,
        models.lengths,
        models.sliced_lengths,
        models.chained_lengths,
        models.summands,
        models.unnamed_summands,
        models.towers,
        models.caches,
        models.branches,
        models.squeezes,
    ],
)
def test_three_times_the_model_is_three_times_the_module(make, tmp_path):
    small, large = checked(make, 12), checked(make, 36)
    small.save(tmp_path / "small.tfit")
    large.save(tmp_path / "large.tfit")
    assert (tmp_path / "large.tfit").stat().st_size < 3.5 * (tmp_path / "small.tfit").stat().st_size
    assert len(kernels(large)) <= len(kernels(small)) + 3


@pytest.mark.parametrize("make", [models.resamplings, models.lengths])
def test_naming_an_extent_cuts_no_graph(make):
    module = checked(make, 12, "vulkan:lavapipe", lavapipe())
    assert len(module._contents.header.entries) == 1
