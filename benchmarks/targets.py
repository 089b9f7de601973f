"""Speed targets: PyTorch's time over ours, as a family's geometric mean."""

from benchmarks.case import CHANNELS_LAST

# (Layout, family, pass) -> the least ratio.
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
