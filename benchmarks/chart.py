"""Draws each family's lead over PyTorch as an SVG bar chart.

The background is transparent, and every colour reads on both white and near-black.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean

from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST
from benchmarks.contenders import TORCH
from benchmarks.measure import Measurement
from benchmarks.operators import GRADIENT_PASSES
from benchmarks.report import speedups

FAMILY_TITLES = {
    "dense3x3": "Dense 3x3",
    "dense": "Other dense",
    "grouped": "Grouped",
    "depthwise": "Depthwise",
    "pool": "Pools",
}
COLOURS = {CHANNELS_LAST: "#2f7de1", CHANNELS_FIRST: "#d9730d"}
INK = "#737b85"
WIDTH, LEFT, RIGHT, TOP, BOTTOM = 640, 110, 60, 62, 28
BAR, BAR_GAP, FAMILY_GAP = 14, 2, 14


def family_means(measurements: Sequence[Measurement]) -> dict[str, dict[str, float]]:
    """Family -> layout -> the geometric mean of PyTorch's time over ours, for the gradients."""
    means: dict[str, dict[str, float]] = {}
    gradients = [row for row in measurements if row.pass_name in GRADIENT_PASSES]
    for family in FAMILY_TITLES:
        for layout in COLOURS:
            if rows := [r for r in gradients if (r.layer.family, r.layout) == (family, layout)]:
                means.setdefault(family, {})[layout] = geometric_mean(speedups(rows, TORCH))
    return means


def draw(means: dict[str, dict[str, float]]) -> str:
    longest = max(mean for bars in means.values() for mean in bars.values())
    unit = (WIDTH - LEFT - RIGHT) / max(longest, 2)
    layouts = [layout for layout in COLOURS if any(layout in bars for bars in means.values())]
    pitch = len(layouts) * (BAR + BAR_GAP) + FAMILY_GAP
    foot = TOP + len(means) * pitch - FAMILY_GAP / 2
    title = "Gradients: PyTorch's time over that of jax_gradops (longer is better)"
    parts = list(legend({layout.replace("_", "-"): COLOURS[layout] for layout in layouts}))
    for place, (family, bars) in enumerate(means.items()):
        top = TOP + place * pitch
        middle = top + (pitch - FAMILY_GAP) / 2 + 4
        parts.append(text(LEFT - 10, middle, FAMILY_TITLES[family], 'text-anchor="end"'))
        for layout, mean in bars.items():
            y = top + layouts.index(layout) * (BAR + BAR_GAP)
            parts.append(bar(LEFT, y, mean * unit, COLOURS[layout]))
            parts.append(text(LEFT + max(mean, 1) * unit + 6, y + BAR - 2, f"{mean:.2f}&#215;"))
    parts += [
        f'<path d="M{LEFT + unit:.1f} {TOP - 6}V{foot:.1f}" stroke="{INK}" stroke-width="1.5" '
        'stroke-dasharray="4 3"/>',
        text(LEFT + unit, foot + 16, "PyTorch", 'text-anchor="middle"'),
    ]
    return document(title, foot + BOTTOM, parts)


def document(title: str, height: float, parts: Sequence[str]) -> str:
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height:.0f}" '
        f'viewBox="0 0 {WIDTH} {height:.0f}" role="img" fill="{INK}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="13">',
        f"<title>{title}</title>",
        text(LEFT, 18, title, 'font-weight="bold"'),
    ]
    return "\n".join([*head, *parts, "</svg>", ""])


def legend(colours: Mapping[str, str]) -> Iterator[str]:
    for place, (label, colour) in enumerate(colours.items()):
        x = LEFT + 130 * place
        yield bar(x, 30, BAR, colour)
        yield text(x + BAR + 6, 30 + BAR - 2, label)


def bar(x: float, y: float, length: float, colour: str) -> str:
    size = f'width="{length:.1f}" height="{BAR}"'
    return f'<rect x="{x}" y="{y}" {size} rx="2" fill="{colour}"/>'


def text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}'.rstrip() + f">{text}</text>"
