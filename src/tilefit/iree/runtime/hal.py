"""Drivers and devices, which are only names until a module is loaded."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilefit.iree.loading import DRIVERS, SERIAL_DRIVERS, device_of
from tilefit.iree.runtime.errors import RefusalError, refusing
from tilefit.runtime import devices


@dataclass(frozen=True)
class HalDevice:
    name: str  # ours
    threads: int | None


@dataclass(frozen=True)
class HalDriver:
    uri: str

    @staticmethod
    def query() -> list[str]:
        return list(DRIVERS)

    def query_available_devices(self) -> list[dict[str, Any]]:
        with refusing():
            backend = device_of(self.uri)[1].partition(":")[0]
            if backend == "cpu":
                return [{"device_id": 0, "path": "", "name": "default"}]
            names = enumerate(devices.list_devices(backend))
            return [{"device_id": n, "path": str(n), "name": name} for n, name in names]

    def create_default_device(self, allocators: object = None) -> HalDevice:
        return get_device(self.uri)

    def create_device(
        self, device: int | Mapping[str, Any], params: object = None, allocators: object = None
    ) -> HalDevice:
        number = device["device_id"] if isinstance(device, Mapping) else device
        return get_device(f"{self.uri.partition('://')[0]}://{number}")

    def create_device_by_uri(self, device_uri: str, allocators: object = None) -> HalDevice:
        return get_device(device_uri)


query_available_drivers = HalDriver.query


@refusing()
def get_driver(device_uri: str) -> HalDriver:
    device_of(device_uri)
    return HalDriver(device_uri)


@refusing()
def get_device(device_uri: str, cache: bool = True) -> HalDevice:
    driver, name = device_of(device_uri)
    if not name.startswith("cpu"):
        devices.open_device(name)
    return HalDevice(name, 1 if driver in SERIAL_DRIVERS else None)


def get_first_device(device_uris: Sequence[str] | None = None, cache: bool = True) -> HalDevice:
    if device_uris is None:
        device_uris = os.environ.get("IREE_DEFAULT_DEVICE", "local-task").split(",")
    problem = RefusalError("no device is named")
    for uri in device_uris:
        try:
            return get_device(uri.strip())
        except RefusalError as error:
            problem = error
    raise problem
