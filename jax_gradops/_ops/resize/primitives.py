"""The one primitive of resizing. Its transpose is itself, with the taps transposed."""

from typing import Any

import numpy as np
from jax.interpreters import ad

from jax_gradops._core.images import X, Y, image_spec
from jax_gradops._core.spec import Attributes
from jax_gradops._ops.resize import lax_route
from jax_gradops._ops.resize.taps import TapOptions
from jax_gradops._primitives.definition import as_function, define


def _attributes(options: TapOptions) -> Attributes:
    starts, counts, weights = (
        [entry for axis in options.axes for entry in getattr(axis, name)]
        for name in ("starts", "counts", "weights")
    )
    bits = np.array(weights, np.float64).view(np.int64).tolist()
    return {"starts": tuple(starts), "counts": tuple(counts), "weights": tuple(bits)}


def _transpose(dy: Any, x: Any, *, options: TapOptions) -> list[Any]:
    return [resize_p.bind(dy, options=options.transposed)]


resize_p = define(image_spec("resize", [X], Y, lax_route.resize, attributes=_attributes))
ad.deflinear2(resize_p, _transpose)
resize = as_function(resize_p)


def resize_grad(options: TapOptions, dy: Any) -> Any:
    return resize(options.transposed, dy)
