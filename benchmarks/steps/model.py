"""A network in some JAX library, as a training step sees it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Model(NamedTuple):
    params: Any
    statistics: Any
    # From the parameters, the running statistics and the images: the logits and new statistics.
    apply: Callable[[Any, Any, jax.Array], tuple[jax.Array, Any]]
    # From a tree like `params`, its arrays in Flax's layout and in the order of the layers.
    in_flax_form: Callable[[Any], Sequence[np.ndarray]]
    channels_first: bool = False
