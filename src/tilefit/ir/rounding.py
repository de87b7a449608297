"""Rounding of plain numbers. `index.ceildiv` is for indices, which may hold symbols."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def even_part(whole: int, most: int) -> int:
    """The size of the fewest, and most nearly equal, parts that are no larger than `most`."""
    return ceil_div(whole, ceil_div(whole, most))
