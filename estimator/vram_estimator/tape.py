"""From a list of operations to the order in which ggml takes and gives back their memory.

1. A result is taken when its operation runs, and given back after the last operation that reads it.
2. The operations on the card are cut into splits. A new one begins at each operation whose weight is in RAM,
   and after each operation that ran on the CPU. Before Ollama 0.40, a weight joins a split that copies nothing yet.
3. Whatever a split needs from RAM, weights and inputs alike, is copied in before its first operation.
"""

from collections.abc import Sequence

from vram_estimator.heap import NOTHING, Heap, Span

# A tensor is known by a number. The lowest outlive the block that is being recorded.
TensorId = int
LASTING_TENSORS = 80
NO_TENSOR: TensorId = -1
# (tensor, bytes to take for it). With 0 bytes it is given back.
Tape = Sequence[tuple[TensorId, int]]


class Recorder:
    def __init__(self, splits_at_every_weight: bool) -> None:
        self._splits_at_every_weight = splits_at_every_weight
        # For each operation: what is taken before it runs, and the tensors that it reads or writes.
        self._takes: list[list[tuple[TensorId, int]]] = [[]]
        self._results: list[tuple[TensorId, int]] = [(NO_TENSOR, 0)]
        self._last_use: dict[TensorId, int] = {}
        self._split = self._takes[0]
        self._split_ended = self._awaits_weight = False
        self._next_id = LASTING_TENSORS

    def _new_id(self) -> TensorId:
        self._next_id += 1
        return self._next_id - 1

    def run(
        self, size_bytes: int, *sources: TensorId, copies: Sequence[int] = (), inputs: Tape = (), weight_bytes: int = 0
    ) -> TensorId:
        """One operation on the card. With no `size_bytes` it works in place, and its result is its first source.

        It reads a weight of `weight_bytes` and tensors of the sizes in `copies` from RAM, and the lasting `inputs`.
        """
        now = len(self._takes)
        self._takes.append([])
        begins_a_split = weight_bytes and (self._splits_at_every_weight or not self._awaits_weight)
        if begins_a_split or self._split_ended:
            self._split, self._split_ended = self._takes[now], False
        if weight_bytes or any(copies):
            self._awaits_weight = False
        for copied_bytes in (weight_bytes, *copies):
            if copied_bytes:
                self._split.append((copy := self._new_id(), copied_bytes))
                self._last_use[copy] = now
        self._split += inputs
        result = self._new_id() if size_bytes else next(iter(sources), NO_TENSOR)
        self._results.append((result, size_bytes))
        for tensor in (*sources, result):
            self._last_use[tensor] = now
        return result

    def run_on_cpu(self, *sources: TensorId) -> None:
        self.run(0, *sources)
        self._split_ended = self._awaits_weight = True

    def meet_shared_weight(self, copied_already: bool) -> None:
        """The next operation has a weight in RAM that all blocks share, and that is copied only once."""
        self._split_ended, self._awaits_weight = True, copied_already

    def copy_in(self, inputs: Tape) -> None:
        """Lasting inputs of later operations that belong to the present split."""
        self._split += inputs

    def copy_of(self, size_bytes: int) -> TensorId:
        """An input of the present split that is given back after its last use."""
        self._split.append((copy := self._new_id(), size_bytes))
        return copy

    def tape(self, kept: Sequence[TensorId], replaced: Sequence[TensorId] = ()) -> Tape:
        """The `kept` results are not given back. Of the lasting tensors, only the `replaced` ones are."""
        gives: list[list[tuple[TensorId, int]]] = [[] for _ in self._takes]
        for tensor, last in self._last_use.items():
            if tensor not in kept and (tensor >= LASTING_TENSORS or tensor in replaced):
                gives[last].append((tensor, 0))
        tape: list[tuple[TensorId, int]] = []
        for takes, result, given in zip(self._takes, self._results, gives, strict=True):
            tape += takes
            if result[1]:
                tape.append(result)
            tape += given
        return tape


def play(tape: Tape, heap: Heap, spans: dict[TensorId, Span]) -> None:
    """`spans` holds the tensors that are in memory. One that is there already is not taken again."""
    for tensor, size_bytes in tape:
        if not size_bytes:
            heap.give(spans.pop(tensor, NOTHING))
        elif tensor not in spans:
            spans[tensor] = heap.take(size_bytes)
