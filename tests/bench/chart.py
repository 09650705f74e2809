"""The pressure benchmark as SVG: memory above, layers below."""

from itertools import groupby

LEFT, RIGHT, HEIGHT = 56, 744, 130
GREY, BLUE, INK = "#c9ccd1", "#2f6fde", "#33373d"
PHASES = {"game": "a game", "images": "image generator", "wavering": "wavering at the limit"}


def draw(moments, best, total, limit, layers):
    ends = [later.at for later in moments[1:]] + [moments[-1].at + 1]

    def x(seconds):
        return round(LEFT + (RIGHT - LEFT) * seconds / ends[-1], 1)

    def steps(shares, floor):
        rows = zip(moments, ends, shares, strict=True)
        return " ".join(f"{x(t)},{floor - HEIGHT * share:.1f}" for m, end, share in rows for t in (m.at, end))

    def area(shares, floor, colour):
        return f'<polygon points="{LEFT},{floor} {steps(shares, floor)} {RIGHT},{floor}" fill="{colour}"/>'

    def line(shares, floor, colour, style=""):
        return f'<polyline points="{steps(shares, floor)}" fill="none" stroke="{colour}" {style}/>'

    def text(across, down, words, anchor="start", colour=INK):
        return f'<text x="{across}" y="{down}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    upper, lower, dashed = 180, 360, 'stroke-dasharray="4 3"'
    parts = [
        '<rect width="760" height="392" fill="white"/>',
        text(
            LEFT,
            20,
            f'GPU memory (simulated card): other programs in grey, and <tspan fill="{BLUE}">the model</tspan>',
        ),
        area([m.used / total for m in moments], upper, BLUE),
        area([m.other / total for m in moments], upper, GREY),
        line([limit] * len(moments), upper, INK, dashed),
        text(LEFT - 6, upper - HEIGHT * limit + 4, f"{limit:.0%}", "end"),
        text(
            LEFT,
            216,
            f'Layers on the GPU: <tspan fill="{BLUE}">GPU Scaler</tspan> and, dashed, the best with hindsight',
        ),
        line([m.layers / layers for m in moments], lower, BLUE, 'stroke-width="2.5"'),
        line([count / layers for count in best], lower, INK, dashed),
        line([0] * len(moments), lower, GREY),
        text(LEFT - 6, lower - HEIGHT + 4, layers, "end"),
        *(text(LEFT - 6, floor + 4, 0, "end") for floor in (upper, lower)),
        *(text(x(seconds), lower + 20, f"{seconds} s", "middle") for seconds in range(0, int(ends[-1]), 20)),
    ]
    for phase, group in groupby(moments, lambda m: m.phase):
        times = [m.at for m in group]
        parts += [text(x((times[0] + times[-1] + 1) / 2), 46, PHASES[phase], "middle")] if phase in PHASES else []
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 392" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])
