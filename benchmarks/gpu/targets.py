"""Speed targets on a GPU, each for a geometric mean over layers of one type."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.contenders import OURS
from benchmarks.measure import Measurement

OVER_PEER = "peer/ours"


@dataclass(frozen=True)
class Target:
    layers: str
    figure: str
    covers: Callable[[Measurement], bool]
    value: Callable[[Measurement], float]
    least: float


def _over_peer(family: str, backward_pass: str) -> Target:
    def covers(row: Measurement) -> bool:
        return (row.layer.family, row.pass_name) == (family, backward_pass)

    return Target(family, OVER_PEER, covers, lambda row: row.peer_over_ours, 1.5)


def _near_copy(layers: str, covers: Callable[[Measurement], bool]) -> Target:
    return Target(layers, "of copy", covers, lambda row: row.share_of_limit(OURS), 0.75)


def _is_depthwise_3x3(row: Measurement) -> bool:
    return (row.layer.family, row.layer.window, row.layer.rank) == ("depthwise", 3, 2)


TARGETS = (
    _over_peer("depthwise", "dx+dw"),
    _over_peer("pool", "forward+backward"),
    _near_copy("depthwise 3x3", _is_depthwise_3x3),
    _near_copy("pool", lambda row: row.layer.family == "pool"),
)
