"""Describe weights as they cross a link, packed into flat parameters."""

import math
import re
from typing import NamedTuple


def item_size(dtype: str) -> int:
    return int(re.findall(r"\d+", dtype)[0]) // 8


class Block(NamedTuple):
    """A block is the part of a wide weight that lies between two positions on one axis."""

    of: str
    whole_shape: tuple[int, ...]
    axis: int
    start: int


class ParameterInfo(NamedTuple):
    """What it takes to pack a weight, or a term of its gradient, with others."""

    weight: str
    shape: tuple[int, ...]
    dtype: str
    wire: str  # its type on a link
    fixed: bool = False  # the step does not change it, so the devices may keep it
    block: Block | None = None  # if it is a part of a variable
    overflows: bool = False  # It is a gradient that one device would have made in float16.

    @property
    def variable(self) -> str:
        return self.block.of if self.block else self.weight

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class FlatParameter(NamedTuple):
    """A flat parameter is a set of weights of one type, laid end to end.

    They travel together, between their owners and the `devices`.
    """

    parameters: tuple[ParameterInfo, ...]
    owners: tuple[str, ...]
    devices: tuple[str, ...]

    @property
    def elements(self) -> int:
        return sum(parameter.elements for parameter in self.parameters)
