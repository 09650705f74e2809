"""A model of ggml's graph allocator: best fit among the holes, and otherwise at the top."""

from bisect import bisect_left

_ALIGNMENT = 128
# (start, end)
Span = tuple[int, int]
NOTHING: Span = (0, 0)


class Heap:
    __slots__ = ("holes", "live", "live_peak", "peak", "top")

    def __init__(self, holes: tuple[Span, ...] = (), top: int = 0) -> None:
        self.holes, self.top = list(holes), top
        self.live = top - sum(end - start for start, end in holes)
        # The highest address used, and the most bytes in use at once.
        self.peak, self.live_peak = top, self.live

    def take(self, size: int) -> Span:
        if not size:
            return NOTHING
        size = -(-size // _ALIGNMENT) * _ALIGNMENT
        self.live += size
        if self.live > self.live_peak:
            self.live_peak = self.live
        best, best_size = -1, 1 << 62
        for index, (start, end) in enumerate(self.holes):
            if size <= end - start <= best_size:
                best, best_size = index, end - start
        if best < 0:
            start, self.top = self.top, self.top + size
            if self.top > self.peak:
                self.peak = self.top
        else:
            start, end = self.holes[best]
            self.holes[best : best + 1] = [(start + size, end)] if size < best_size else []
        return start, start + size

    def give(self, *spans: Span) -> None:
        holes = self.holes
        for start, end in spans:
            if start == end:
                continue
            self.live -= end - start
            at = bisect_left(holes, (start, end))
            if at < len(holes) and holes[at][0] == end:
                end = holes.pop(at)[1]
            if at and holes[at - 1][1] == start:
                at -= 1
                start = holes.pop(at)[0]
            if end == self.top:
                self.top = start
            else:
                holes.insert(at, (start, end))
