"""Speed targets: for some families' means, and for every row of the others."""

from benchmarks.case import CHANNELS_LAST
from benchmarks.contenders import OURS
from benchmarks.measure import Measurement

# (Layout, family, pass) -> the least geometric mean of PyTorch's time over ours.
TARGETS = {
    (CHANNELS_LAST, "dense3x3", "forward"): 1.0,
    (CHANNELS_LAST, "dense3x3", "dx+dw"): 1.0,
    (CHANNELS_LAST, "dense", "forward"): 1.0,
    (CHANNELS_LAST, "dense", "dx+dw"): 1.0,
    (CHANNELS_LAST, "grouped", "forward"): 1.0,
    (CHANNELS_LAST, "grouped", "dx+dw"): 1.0,
    (CHANNELS_LAST, "depthwise", "forward"): 1.0,
    (CHANNELS_LAST, "depthwise", "dx+dw"): 3.0,
    (CHANNELS_LAST, "pool", "forward+backward"): 1.2,
}

# In these, each layer and pass is held against the faster peer.
ROW_TARGET_FAMILIES = ("transposed", "separable", "copy", "adaptive", "bfloat16", "float64")
PEER_TARGET = 1.0
PEER_TARGET_AT_COPY_SPEED = 0.9
# The part of the probe's copy speed that counts as having reached it.
COPY_SPEED_SHARE = 0.8
# The most that a half type may take, as a multiple of our float32 time.
HALF_TYPE_TARGET = 1.2


def peer_target(measurement: Measurement) -> float:
    """The least ratio of the faster peer's time to ours."""
    slower = max(measurement.seconds[OURS], measurement.seconds[measurement.faster_peer])
    at_copy_speed = measurement.copy_seconds / slower >= COPY_SPEED_SHARE
    return PEER_TARGET_AT_COPY_SPEED if at_copy_speed else PEER_TARGET
