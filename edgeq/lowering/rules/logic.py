"""Comparisons, and what is done with their results, as in a detector's post-processing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from edgeq.lowering import fixed_point
from edgeq.lowering.primitives import Formula
from edgeq.lowering.program import Value
from edgeq.lowering.rules.arithmetic import elementwise
from edgeq.lowering.site import NUMBERS, STORED, Rule, Site
from edgeq.model.graph import Array


def compare(function: Callable[..., Any], site: Site) -> Value:
    site.dtype(site.result, ["bool"])
    a = site.input(0, NUMBERS)
    b = site.input(1, [a.dtype.name])
    if not a.is_byte:
        return elementwise(site, Formula(function), a, b)
    scales = site.scale(site.tensor(0)), site.scale(site.tensor(1))

    def in_256ths(*arrays: Array) -> Any:
        return function(
            *(
                fixed_point.multiply((x.astype(np.int64) - z) << 8, *fixed_point.to_multiplier(s))
                for x, (s, z) in zip(arrays, scales, strict=True)
            )
        )

    return elementwise(site, Formula(in_256ths), a, b)


def logical(function: Callable[..., Any], operands: int, site: Site) -> Value:
    site.dtype(site.result, ["bool"])
    inputs = [site.input(position, ["bool"]) for position in range(operands)]
    return elementwise(site, Formula(function), *inputs)


def select(site: Site) -> Value:
    kind = [site.dtype(site.result, STORED).name]
    condition, a, b = site.input(0, ["bool"]), site.input(1, kind), site.input(2, kind)
    if site.operator.code == "SELECT" and len(condition.shape) == 1:  # it picks whole rows
        condition = site.reshape(condition, condition.shape + (1,) * (len(a.shape) - 1))
    return elementwise(site, Formula(np.where), condition, a, b)


RULES: dict[str, Rule] = {
    "EQUAL": partial(compare, np.equal),
    "GREATER": partial(compare, np.greater),
    "GREATER_EQUAL": partial(compare, np.greater_equal),
    "LESS": partial(compare, np.less),
    "LESS_EQUAL": partial(compare, np.less_equal),
    "LOGICAL_AND": partial(logical, np.logical_and, 2),
    "LOGICAL_NOT": partial(logical, np.logical_not, 1),
    "LOGICAL_OR": partial(logical, np.logical_or, 2),
    "NOT_EQUAL": partial(compare, np.not_equal),
    "SELECT": select,
    "SELECT_V2": select,
}
