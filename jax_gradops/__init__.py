"""Fast, trustworthy convolution and pooling gradients for JAX."""

from jax_gradops._autodiff import forward_mode
from jax_gradops._version import __version__
from jax_gradops.convolution import conv, conv_backward
from jax_gradops.explanation import Explanation, Step, explain
from jax_gradops.pooling import avg_pool, avg_pool_backward, max_pool, max_pool_backward

__all__ = [
    "Explanation",
    "Step",
    "__version__",
    "avg_pool",
    "avg_pool_backward",
    "conv",
    "conv_backward",
    "explain",
    "forward_mode",
    "max_pool",
    "max_pool_backward",
]
