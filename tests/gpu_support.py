"""What tests need in order to run on a GPU device."""

import os

import pytest

import tilefit
from tilefit.runtime import devices


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def lavapipe():
    """The name that `tilefit.load` takes for Mesa's software Vulkan driver."""
    try:
        names = devices.list_devices("vulkan")
    except tilefit.Error as error:
        missing(f"lavapipe is not installed: {error}")
    for number, name in enumerate(names):
        if name.startswith("llvmpipe"):
            # Older releases, which have no matrices, end loops early without a word.
            if devices.open_device(f"vulkan:{number}").target.matrices:
                return f"vulkan:{number}"
            missing("lavapipe is too old; conda-forge's mesa-lavapipe will do")
    missing("lavapipe is not installed")
