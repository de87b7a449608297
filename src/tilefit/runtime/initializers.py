"""Inputs that have an initializer, which a call may give or leave out.

`main` has them as constants, so it is as fast as any model. Two more functions serve the calls that
give one: the first takes them as inputs, and the second returns their defaults.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilefit.errors import Error
from tilefit.ir.program import Signature
from tilefit.runtime.arguments import in_order
from tilefit.wording import quote

OVERRIDING = "main with initializers"
DEFAULTS = "initializers of main"  # it also names those that stay constant, with empty results


class Initializers(NamedTuple):
    signatures: Sequence[Signature]
    main: int
    overriding: int  # `main` again, if all of them stay constant
    defaults: int

    @staticmethod
    def of(signatures: Sequence[Signature], number: int) -> Initializers | None:
        numbers = {each.names[0]: n for n, each in enumerate(signatures[:3])}
        if numbers.get("main") != number or DEFAULTS not in numbers:
            return None
        return Initializers(signatures, number, numbers.get(OVERRIDING, number), numbers[DEFAULTS])

    @property
    def names(self) -> list[str]:
        return [port.name for port in self.signatures[self.defaults].outputs]

    def are_given(self, count: int, named: Mapping[str, Any]) -> bool:
        required = len(self.signatures[self.main].inputs)
        return count > required or (bool(named) and not named.keys().isdisjoint(self.names))

    def check(self, count: int, named: Mapping[str, Any]) -> None:
        """Refuses values for those that stay constant."""
        taken = [port.name for port in self.signatures[self.overriding].inputs]
        fixed = [name for name in self.names if name not in taken]
        by_name = [name for name in fixed if name in named]
        by_position = fixed[: max(count - len(taken), 0)]
        if given := by_name or by_position:
            raise Error(
                f"input {quote(given[0])} was compiled as a constant, from its initializer\n"
                "  to give it a value, name it when compiling, in --shape or `shapes`"
            )

    def complete(
        self, positional: Sequence[Any], named: Mapping[str, Any], defaults: Sequence[Any]
    ) -> Sequence[Any]:
        """The inputs of `overriding`. More values than `main` takes go in the graph's order."""
        self.check(len(positional), named)
        signature = self.signatures[self.overriding]
        is_long = len(positional) > len(self.signatures[self.main].inputs)
        ports = (signature if is_long else self.signatures[self.main]).inputs
        placed = {port.name: value for port, value in zip(ports, positional, strict=False)}
        if len(placed) < len(positional):
            return in_order(signature, positional, named)
        if twice := sorted(placed.keys() & named.keys()):
            raise Error(f"input {quote(twice[0])} is given twice")
        values = dict(zip(self.names, defaults, strict=True))
        values = {port.name: values[port.name] for port in signature.inputs if port.name in values}
        return in_order(signature, (), {**values, **placed, **named})
