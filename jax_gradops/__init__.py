"""Fast, trustworthy convolution and pooling gradients for JAX."""

from jax_gradops import lax
from jax_gradops._backend.native import export_checks
from jax_gradops._primitives.custom_vjp import forward_mode
from jax_gradops._version import __version__
from jax_gradops.adaptive import adaptive_avg_pool, adaptive_max_pool
from jax_gradops.comparison import Comparison, Difference, compare
from jax_gradops.convolution import conv, conv_backward, conv_transpose
from jax_gradops.explanation import Explanation, Step, explain, explain_for
from jax_gradops.memory import keep_freed_memory
from jax_gradops.padding import pad, pad_backward
from jax_gradops.patches import col2im, im2col
from jax_gradops.pooling import avg_pool, avg_pool_backward, max_pool, max_pool_backward
from jax_gradops.profiling import Profile, Timing, profile
from jax_gradops.resizing import resize, resize_backward
from jax_gradops.separable import depthwise_conv, separable_conv
from jax_gradops.switch import disable, enable, enabled
from jax_gradops.unpooling import max_unpool

__all__ = [
    "Comparison",
    "Difference",
    "Explanation",
    "Profile",
    "Step",
    "Timing",
    "__version__",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "avg_pool_backward",
    "col2im",
    "compare",
    "conv",
    "conv_backward",
    "conv_transpose",
    "depthwise_conv",
    "disable",
    "enable",
    "enabled",
    "explain",
    "explain_for",
    "export_checks",
    "forward_mode",
    "im2col",
    "keep_freed_memory",
    "lax",
    "max_pool",
    "max_pool_backward",
    "max_unpool",
    "pad",
    "pad_backward",
    "profile",
    "resize",
    "resize_backward",
    "separable_conv",
]
