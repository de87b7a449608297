"""What all front ends do alike: inputs and results as the user asks for them, and refusals."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilefit.errors import Error, Location, working_on
from tilefit.frontends.options import ImportOptions
from tilefit.ir.dtypes import DType, type_text
from tilefit.ir.graph import Tensor
from tilefit.ir.index import Index, Symbol
from tilefit.ir.limits import MOST_STARS, check_op_count, check_shape
from tilefit.ir.names import is_placeholder, namesake
from tilefit.ops.elementwise import convert
from tilefit.wording import counted, quote, some_of

F = TypeVar("F", bound=Hashable)

_OUT_OF_SCOPE = {
    "strings": re.compile(r"(onnx\.)?(String|Regex)"),
    "image decoding": re.compile(r"(onnx\.)?ImageDecoder"),
    "the ML domain": re.compile(r"ai\.onnx\.ml\."),
    "the training domain": re.compile(r"ai\.onnx\.preview\.training\."),
}


@dataclass(frozen=True)
class DeclaredInput:
    """An extent is a number, a name that other extents may share, or None. So may the rank be."""

    name: str
    dtype: DType
    extents: Sequence[int | str | None] | None


def check_shape_names(inputs: Collection[str], options: ImportOptions, file: str) -> None:
    for name in options.shapes:
        if name not in inputs:
            known = ", ".join(map(quote, inputs)) or "none"
            raise Error(f"{file}: a shape is given for {quote(name)}, but the inputs are {known}")


def _matches(pattern: str, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    form = re.compile("(.*)".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    return {name: match.groups() for name in names if (match := form.fullmatch(name))}


def check_state_names(inputs: Collection[str], options: ImportOptions, file: str) -> None:
    for pattern, result in options.state.items():
        if pattern.count("*") != result.count("*") or pattern.count("*") > MOST_STARS:
            rule = f"need the same number of stars, and at most {MOST_STARS}"
            raise Error(f"state {quote(pattern)} and its result {quote(result)} {rule}")
        if not _matches(pattern, inputs):
            known = some_of(list(map(quote, inputs)), 8) if inputs else "none"
            raise Error(f"{file}: state {quote(pattern)} matches no input; the inputs are {known}")


def state_pairs(
    inputs: Collection[str], outputs: Collection[str], options: ImportOptions, file: str
) -> dict[str, str]:
    """The inputs that are state, in their order, each with the result that replaces it."""
    pairs: dict[str, str] = {}
    for pattern, template in options.state.items():
        for name, texts in _matches(pattern, inputs).items():
            parts = zip(template.split("*"), (*texts, ""), strict=True)
            result = "".join(fixed + text for fixed, text in parts)
            if result not in outputs:
                known = some_of(list(map(quote, outputs)), 8) if outputs else "none"
                problem = f"state {quote(name)} has no result {quote(result)}"
                raise Error(f"{file}: {problem}; the results are {known}")
            if pairs.setdefault(name, result) != result:
                both = f"{quote(pairs[name])} and {quote(result)}"
                raise Error(f"{file}: state {quote(name)} has two results, {both}")
    return {name: pairs[name] for name in inputs if name in pairs}


def _demotion(dtype: DType, options: ImportOptions) -> DType:
    if dtype in options.demotions and options.on_demotion:
        options.on_demotion(dtype)
    return options.demotions.get(dtype, dtype)


def make_inputs(
    declared: Sequence[DeclaredInput], options: ImportOptions, file: str
) -> dict[str, Tensor]:
    """Each dynamic extent has its own symbol. A given shape fixes the others of its names too."""
    shapes = options.shapes
    check_shape_names({item.name: None for item in declared}, options, file)
    given: defaultdict[str, set[int]] = defaultdict(set)
    for item in (item for item in declared if item.name in shapes):
        for name, size in _named_sizes(item, shapes[item.name], file):
            given[name].add(size)
    fixed = {
        name: min(sizes)
        for name, sizes in given.items()
        if len(sizes) == 1 and not is_placeholder(Symbol(name))
    }
    fixed |= options.extents
    inputs, seen = {}, set[str]()
    for item in declared:
        extents = shapes.get(item.name, item.extents)
        if extents is None:
            raise Error(f"{file}: input {quote(item.name)} has no rank; give it one with --shape")
        shape: list[Index] = []
        for position, extent in enumerate(extents):
            place = f"{item.name}.{position}"
            if isinstance(extent, str) and extent not in fixed:
                shape.append(namesake(extent, place) if extent in seen else Symbol(extent))
                seen.add(extent)
            elif extent is None:
                shape.append(Symbol(place))
            else:
                shape.append(fixed[extent] if isinstance(extent, str) else extent)
        with working_on([Location(file, "input", item.name)]):
            check_shape(shape)
        if item.name in inputs:
            raise Error(f"{file}: two inputs are named {quote(item.name)}")
        inputs[item.name] = Tensor(_demotion(item.dtype, options), tuple(shape))
    return inputs


def demoted(outputs: Mapping[str, Tensor], options: ImportOptions) -> dict[str, Tensor]:
    return {name: convert(x, _demotion(x.dtype, options)) for name, x in outputs.items()}


def _named_sizes(item: DeclaredInput, shape: Sequence[int], file: str) -> Iterator[tuple[str, int]]:
    if item.extents is None:
        return
    own = type_text(tuple("?" if n is None else n for n in item.extents), item.dtype)
    given = type_text(tuple(shape), item.dtype)
    problem = f"{file}: input {quote(item.name)} is {own}, so it cannot be {given}"
    if len(shape) != len(item.extents):
        raise Error(problem)
    for extent, size in zip(item.extents, shape, strict=True):
        if isinstance(extent, int) and extent != size:
            raise Error(problem)
        if isinstance(extent, str):
            yield extent, size


def check_inlined_size(root: F, callees: Callable[[F], Iterable[F | None]]) -> None:
    """Counts a function's ops without inlining any. `callees` gives None for a plain op.

    Recursion counts as one op, and is refused where it is met.
    """
    sizes, pending = {root: 1}, [(root, iter(callees(root)))]
    counts = [0]
    while pending:
        for callee in pending[-1][1]:
            if callee is not None and callee not in sizes:
                sizes[callee] = 1
                pending.append((callee, iter(callees(callee))))
                counts.append(1)
                break
            counts[-1] += 1 if callee is None else sizes[callee]
        else:
            size = sizes[pending.pop()[0]] = counts.pop()
            check_op_count(size)
            if counts:
                counts[-1] += size


def unsupported_error(file: str, uses: Sequence[tuple[str, str]]) -> Error:
    """Lists every op that we lack. Each use is an op's name and its place."""
    counts, first = Counter(op for op, _ in uses), dict(reversed(uses))
    shown = {op: quote(op)[1:-1] for op in sorted(counts)}
    if len(counts) > 6:
        details = [", ".join(f"{text} ({counts[op]})" for op, text in shown.items())]
    else:
        times = {op: "once" if n == 1 else f"{n} times, first" for op, n in counts.items()}
        details = [f"{text}: used {times[op]} at {first[op]}" for op, text in shown.items()]
    heading = f"{file}: {counted(len(counts), 'unsupported operator')}"
    topics = [topic for topic, names in _OUT_OF_SCOPE.items() if any(map(names.match, counts))]
    details += [f"out of scope: {', '.join(topics)}"] if topics else []
    return Error("\n  ".join([heading, *details]))
