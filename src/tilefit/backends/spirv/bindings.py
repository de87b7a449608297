"""A kernel's parameters, as storage buffers in descriptor set 0.

A binding is declared once for each size of access. One that may exceed the device's range is an
array of descriptors, one for each page, whose length is the specialisation constant of its number.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from tilefit.backends.spirv.codes import Capability, Decoration, Op, Scope, Semantics, Storage
from tilefit.backends.spirv.function import SpirvFunction
from tilefit.backends.spirv.module import Id, Module

# What is done at a pointer to a unit of some size. With no operands it is a load, and gives one.
_Action: TypeAlias = Callable[[SpirvFunction, Id, int, Sequence[Id]], list[Id]]


def _atomic_operands(module: Module) -> tuple[Id, Id]:
    scope = Scope.QueueFamily if module.has_vulkan_model else Scope.Device
    return module.number(scope), module.number(Semantics.Relaxed)


def _store(function: SpirvFunction, pointer: Id, size: int, operands: Sequence[Id]) -> list[Id]:
    if size < 4:
        operands = [function.pure(Op.UConvert, function.module.unit(size), *operands)]
    function.do(Op.Store, pointer, *operands)
    return []


def _replace_bits(function: SpirvFunction, pointer: Id, _: int, operands: Sequence[Id]) -> list[Id]:
    mask, bits = operands
    common = function.module.word, pointer, *_atomic_operands(function.module)
    function.emit(Op.AtomicAnd, *common, function.apply(Op.Not, mask))
    function.emit(Op.AtomicOr, *common, function.apply(Op.BitwiseAnd, bits, mask))
    return []


class Binding:
    def __init__(
        self, module: Module, name: str, number: int, is_written: bool, page_bytes: int | None
    ) -> None:
        self.module, self.name, self.number = module, name, number
        self.is_written, self.page_bytes = is_written, page_bytes
        self._views: dict[int, Id] = {}
        self._accessors: dict[Hashable, Id] = {}
        if page_bytes:
            module.capabilities.add(Capability.StorageBufferArrayDynamicIndexing)
            self._pages = module.declare(Op.SpecConstant, module.word, 1)
            module.decorate(self._pages, Decoration.SpecId, number)

    def _view(self, size: int) -> Id:
        module = self.module
        if size not in self._views:
            units = module.declare(Op.TypeRuntimeArray, 0, module.unit(size))
            module.decorate(units, Decoration.ArrayStride, size)
            type_ = module.block(units)
            if self.page_bytes:
                type_ = module.type(Op.TypeArray, type_, self._pages)
            view = self._views[size] = module.variable(Storage.StorageBuffer, type_, self.name)
            module.decorate(view, Decoration.DescriptorSet, 0)
            module.decorate(view, Decoration.Binding, self.number)
            module.decorate(view, Decoration.Aliased if self.is_written else Decoration.NonWritable)
        return self._views[size]

    def _pointer(self, function: SpirvFunction, size: int, unit: Id, *page: Id) -> Id:
        type_ = self.module.pointer(Storage.StorageBuffer, self.module.unit(size))
        path = *page, self.module.number(0), unit
        return function.pure(Op.AccessChain, type_, self._view(size), *path)

    def load(self, function: SpirvFunction, size: int, unit: Id) -> Id:
        return self._access(function, self._load, size, unit, ())[0]

    def _load(self, function: SpirvFunction, pointer: Id, size: int, _: Sequence[Id]) -> list[Id]:
        emit = function.emit if self.is_written else function.pure
        return [emit(Op.Load, self.module.unit(size), pointer)]

    def store(self, function: SpirvFunction, size: int, unit: Id, value: Id) -> None:
        """A value of one or two bytes comes in the low bits of a word."""
        self._access(function, _store, size, unit, (value,))

    def replace_bits(self, function: SpirvFunction, word: Id, mask: Id, bits: Id) -> None:
        """Writes part of a word, whose other parts other threads may be writing."""
        self._access(function, _replace_bits, 4, word, (mask, bits))

    def report(self, function: SpirvFunction, code: int) -> None:
        """Sets the first word, which any number of threads may do."""
        module = self.module
        pointer = self._pointer(function, 4, module.number(0))
        function.do(Op.AtomicStore, pointer, *_atomic_operands(module), module.number(code))

    def _access(
        self, function: SpirvFunction, action: _Action, size: int, unit: Id, operands: Sequence[Id]
    ) -> list[Id]:
        if not self.page_bytes:
            return action(function, self._pointer(function, size, unit), size, operands)
        module = self.module
        type_ = module.void if operands else module.unit(size)
        if (action, size) not in self._accessors:
            accessor = SpirvFunction(
                module, type_, module.word, *(module.types[x] for x in operands)
            )
            results = self._find_page(accessor, action, size, self.page_bytes // size)
            self._accessors[action, size] = accessor.finish(*results)
        call = function.emit if self.is_written else function.pure
        result = call(Op.FunctionCall, type_, self._accessors[action, size], unit, *operands)
        return [] if operands else [result]

    def _find_page(
        self, function: SpirvFunction, action: _Action, size: int, count: int
    ) -> list[Id]:
        """Threads must agree on a descriptor, so all of them visit each page in turn.

        With one page, only the plain access is left once the driver has the constant.
        """
        module, (unit, *operands) = self.module, function.parameters
        zero, one, units = map(module.number, (0, 1, count))

        def act(page: Id, place: Id) -> list[Id]:
            return action(function, self._pointer(function, size, place, page), size, operands)

        def visit(page: Id, earlier: list[Id]) -> list[Id]:
            is_here = function.test(Op.IEqual, page, function.apply(Op.UDiv, unit, units))
            place = function.apply(Op.UMod, unit, units)
            return function.branch(is_here, lambda: act(page, place), lambda: earlier)

        nothing = [] if operands else [module.once(Op.ConstantNull, module.unit(size))]
        return function.branch(
            function.test(Op.IEqual, self._pages, one),
            lambda: act(zero, unit),
            lambda: function.loop(zero, self._pages, nothing, visit),
        )
