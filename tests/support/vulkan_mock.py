"""Lavapipe, made to answer as another driver would."""

from types import SimpleNamespace

from tilefit.runtime.vulkan import physical
from tilefit.runtime.vulkan.library import vk


class _Library:
    def __init__(self, real, replacements):
        self._real, self._replacements = real, replacements

    def __getattr__(self, name):
        real, replacement = getattr(self._real, name), self._replacements.get(name[2:])
        return (lambda *arguments: replacement(real, *arguments)) if replacement else real


def intercept(monkeypatch, **replacements):
    """Each replacement gets the real function, then its arguments."""
    library = _Library(vk.package.lib, replacements)
    monkeypatch.setattr(vk, "package", SimpleNamespace(**vars(vk.package) | {"lib": library}))


def failing(result):
    return lambda real, *arguments: result


def _assign(structure, fields):
    for name, value in fields.items():
        setattr(
            structure.limits
            if name.startswith("max") and hasattr(structure, "limits")
            else structure,
            name,
            value,
        )


def _editing_the_chain(changes):
    def call(real, device, whole):
        real(device, whole)
        kind = vk.ffi.cast("VkBaseOutStructure *", whole.pNext).sType
        for name, fields in changes.items():
            if vk.new(f"PhysicalDevice{name}").sType == kind:
                _assign(vk.ffi.cast(f"VkPhysicalDevice{name} *", whole.pNext), fields)

    return call


def _editing(fields):
    def call(real, device, structure):
        real(device, structure)
        _assign(structure, fields)

    return call


def pretend(monkeypatch, properties=(), features=(), without=(), **structures):
    """Changes core properties and features, other structures by name, and hides extensions."""
    intercept(
        monkeypatch,
        GetPhysicalDeviceProperties=_editing(dict(properties)),
        GetPhysicalDeviceFeatures=_editing(dict(features)),
        GetPhysicalDeviceProperties2=_editing_the_chain(structures),
        GetPhysicalDeviceFeatures2=_editing_the_chain(structures),
    )
    listed = physical._extensions
    monkeypatch.setattr(physical, "_extensions", lambda *given: listed(*given) - set(without))


OLD_PHONE = {
    "properties": {"apiVersion": physical.V1_1, "maxComputeSharedMemorySize": 16384},
    "features": {"shaderInt64": False, "shaderFloat64": False},
    "without": [option.extension for option in physical._OPTIONS],
}
