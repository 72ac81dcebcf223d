"""Checks of the arguments that are not arrays. Each returns a plain, hashable value."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

type Pair = tuple[int, int]
type IntOrPair = int | Sequence[int]
type Padding = int | str | Sequence[int | Sequence[int]]
type Sides = tuple[Pair, Pair]  # ((top, bottom), (left, right))

# A product of two such integers fits the kernels' 64-bit offsets.
MAX_INTEGER = 2**31 - 1


def integer(name: str, value: Any, minimum: int, maximum: int = MAX_INTEGER) -> int:
    if type(value) is int:
        number = value
    else:
        try:
            if isinstance(value, bool | np.bool_):
                raise TypeError
            number = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not minimum <= number <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum}, got {number}")
    return number


def plain(*values: Any) -> bool:
    """Whether all are Python integers or tuples of those, and so are equal only where they mean the same."""
    for value in values:
        if type(value) is tuple:
            for item in value:
                if type(item) is not int:
                    return False
        elif type(value) is not int:
            return False
    return True


def both(name: str, value: Any) -> Sequence[Any]:
    """Two items, from a pair or from one value that serves twice."""
    if type(value) is tuple and len(value) == 2:
        return value
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) not in (1, 2):
        raise ValueError(f"{name} must be an integer or a pair, got {value!r}")
    return value[0], value[-1]


def pair(name: str, value: Any, minimum: int = 1) -> Pair:
    if type(value) is int and minimum <= value <= MAX_INTEGER:
        return value, value
    first, second = both(name, value)
    return integer(name, first, minimum), integer(name, second, minimum)


def sides(padding: Any) -> Sides | Literal["same"]:
    if type(padding) is int:
        axis = pair("padding", padding, 0)
        return axis, axis
    if isinstance(padding, str):
        return "same" if choice("padding", padding, ("valid", "same")) == "same" else ((0, 0), (0, 0))
    rows, columns = both("padding", padding)
    return pair("padding", rows, 0), pair("padding", columns, 0)


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if isinstance(value, str) and value in options:
        return value
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {value!r}")


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must fit a float, got an integer far beyond that") from None


def three_flags(needs: Any) -> list[bool]:
    if not isinstance(needs, tuple | list) or len(needs) != 3:
        error = ValueError if isinstance(needs, tuple | list) else TypeError
        raise error(f"needs must be three flags, for x, weight and bias, got {needs!r}")
    return [flag("needs", need) for need in needs]
