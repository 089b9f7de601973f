"""Speed targets: for some families' means, and for every row of the others."""

from benchmarks.case import CHANNELS_LAST, LAYOUTS
from benchmarks.contenders import OURS, STOCK, TORCH
from benchmarks.measure import Measurement

# Family -> the least geometric mean of PyTorch's time over ours, channels last and channels first.
GRADIENT_TARGETS = {
    "dense3x3": (2.5, 2.2),
    "dense": (2.1, 1.7),
    "grouped": (2.1, 1.8),
    "depthwise": (6.0, 4.5),
    "pool": (1.8, 1.5),
}
# Channels last, on a CPU with dot instructions.
BFLOAT16_TARGETS = {"dense3x3": 1.4, "dense": 1.2, "grouped": 1.3, "depthwise": 6.0, "pool": 1.5}
GRADIENT_PASSES = ("dx+dw", "forward+backward")
FORWARD_TARGET = 1.2
# The least ratio of any one layer's gradients: in float32 and channels last, and otherwise.
LAYER_FLOORS = (1.0, 0.85)

# In these, each layer and pass is held against the faster peer.
ROW_TARGET_FAMILIES = (
    "transposed",
    "separable",
    "copy",
    "adaptive",
    "extreme",
    "bfloat16",
    "float64",
)
PEER_TARGET = 1.0
PEER_TARGET_AT_COPY_SPEED = 0.9
# The part of the probe's copy speed that counts as having reached it.
COPY_SPEED_SHARE = 0.8
# The most that a half type may take, as a multiple of our float32 time.
HALF_TYPE_TARGET = 1.2

# The most that these may take, as multiples of their baselines in benchmarks/costs.
ENABLED_TARGET = 1.1
PER_EXAMPLE_TARGET = 1.3
ENSEMBLE_TARGET = 1.0
WINOGRAD_FALLBACK_TARGET = 1.15
PADDING_MODE_TARGET = 1.15
# The same in benchmarks/programs, where single times are noisier.
DRAWN_PROGRAM_TARGET = 1.25

# (Network, peer) -> the least ratio of the peer's training step to the one under `enable()`.
STEP_TARGETS = {
    ("resnet18", STOCK): 3.0,
    ("mobilenetv2", STOCK): 10.0,
    ("resnet18", TORCH): 1.7,
    ("mobilenetv2", TORCH): 1.7,
    ("efficientnet_b0", TORCH): 1.7,
    ("convnext_t", TORCH): 1.6,
    ("unet", TORCH): 1.8,
}
MIXED_PRECISION_STEP_TARGETS = {("resnet18", TORCH): 1.3, ("unet", TORCH): 1.3}


def family_target(layout: str, family: str, pass_name: str, dtype: str) -> float | None:
    if family not in GRADIENT_TARGETS:
        return None
    if dtype != "float32":
        has_target = (dtype, layout) == ("bfloat16", CHANNELS_LAST) and pass_name in GRADIENT_PASSES
        return BFLOAT16_TARGETS[family] if has_target else None
    if pass_name in GRADIENT_PASSES:
        return GRADIENT_TARGETS[family][LAYOUTS.index(layout)]
    return FORWARD_TARGET if pass_name == "forward" else None


def layer_floor(layout: str, family: str, pass_name: str, dtype: str) -> float | None:
    if pass_name not in GRADIENT_PASSES or not family_target(layout, family, pass_name, dtype):
        return None
    return LAYER_FLOORS[(layout, dtype) != (CHANNELS_LAST, "float32")]


def peer_target(measurement: Measurement) -> float:
    """The least ratio of the faster peer's time to ours."""
    slower = max(measurement.seconds[OURS], measurement.seconds[measurement.faster_peer])
    at_copy_speed = measurement.copy_seconds / slower >= COPY_SPEED_SHARE
    return PEER_TARGET_AT_COPY_SPEED if at_copy_speed else PEER_TARGET
