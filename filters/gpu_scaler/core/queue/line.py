"""The line before one machine's cards.

Ollama serves whoever asks for a loaded model in order of arrival. So requests wait here, and a model is handed as many
as it has slots, and as many again as spares, so that no slot stands empty. The rules:

1. People go first, and within a class the client that has had the least of the card lately. A client's requests for
   one model keep their order.
2. A client that has had nothing for PATIENCE_SECONDS goes before all others, for one request, which yields to nobody.
3. A spare has not begun, so it is called back at no cost when somebody should go before it.
4. A model that has to push out another waits until that has drained. Background work does so only once it has waited
   many times as long as the swap takes, and its loads make way for a person's.
5. A reply yields where that costs less than the wait for it, and only a few times.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpu_scaler.core.queue.clients import Caller, Habits
from gpu_scaler.core.queue.lanes import (
    FORGOTTEN_SECONDS,
    PATIENCE_SECONDS,
    STALLED_SECONDS,
    Client,
    Lane,
    Model,
    Resumption,
    Stage,
    Turn,
)
from gpu_scaler.core.settings.priorities import Priority

MOST_YIELDS, MOST_YIELDS_WITH_GAMES = 2, 4
# A person's second counts as this many of background work. No reply yields to save them less than one.
_PERSON_WEIGHT, _LEAST_SAVED_SECONDS = 4, 1
_LOADS_IN_A_SHIFT = 12
# How long it is believed who is in a model's way, and how long a request may hold up the next while it is planned.
_RIVALRY_SECONDS, _PLANNING_SECONDS = 5, 0.5
# How long it is believed that a model is still loading, if nobody looks.
_LISTING_SECONDS = 2
_WEDGED_SECONDS = 10
# Two replies overlap for certain once both have been heard this long after the later began.
_OVERLAP_SECONDS = 0.05
# A reply that is this short is over before the next spare has found its way to the slot.
_QUICK_SECONDS, _SPARES_OF_QUICK_WORK = 0.05, 4
_MOST_IDLE = 1024


class Moves(NamedTuple):
    admitted: list[Turn]
    recalled: list[Turn]


class Line:
    def __init__(self) -> None:
        self.lanes: dict[Model, Lane] = {}
        self._arrivals = 0

    # What a request does

    def join(self, request_id: str, caller: Caller, model: Model, now: float) -> Turn:
        self._forget(now)
        lane = self.lanes.get(model) or self.lanes.setdefault(model, Lane(model))
        client = lane.clients.get(caller.name) or lane.clients.setdefault(caller.name, Client(Habits(now)))
        client.habits.note_request(now)
        self._arrivals += 1
        client.waiting.append(turn := Turn(request_id, caller, lane, client, self._arrivals, now))
        return turn

    def _forget(self, now: float) -> None:
        for model, lane in list(self.lanes.items()):
            if len(lane.clients) > _MOST_IDLE and not self._arrivals % _MOST_IDLE:
                lane.clients = {name: client for name, client in lane.clients.items() if client.habits.out}
            is_old = now - lane.ended_at > FORGOTTEN_SECONDS or len(self.lanes) > _MOST_IDLE
            if is_old and not any(client.habits.out for client in lane.clients.values()):
                del self.lanes[model]

    def others_with_work(self, turn: Turn, now: float) -> list[Lane]:
        return [lane for lane in self.lanes.values() if lane is not turn.lane and lane.best_priority(now) is not None]

    def persons_seconds(self, now: float) -> dict[Model, float]:
        """For each model that is answering people, how long the longest of those replies will still take."""
        seconds: dict[Model, float] = {}
        for model, lane in self.lanes.items():
            for turn in lane.present(now):
                if turn.priority is Priority.PERSON and turn.started_at is not None:
                    seconds[model] = max(seconds.get(model, 0), turn.seconds_left(now))
        return seconds

    def may_load(
        self, turn: Turn, rivals: Iterable[Model], listed: Collection[Model], is_blind: bool, now: float
    ) -> bool:
        """For a request whose model is not loaded. If it may not, it waits again."""
        lane, others = turn.lane, self.others_with_work(turn, now)
        if any(each.is_loading for each in lane.turns):
            return True
        if self._has_a_load_before_it(turn, listed):
            self.step_back(turn, now, rest_seconds=_LISTING_SECONDS)
            turn.awaits_a_load = True
            return False
        for other in others if is_blind else ():
            if other.model in listed and other.loaded_at > lane.ended_at - 1 > now - PATIENCE_SECONDS:
                lane.seen_rivals, other.seen_rivals = lane.seen_rivals | {other.model}, other.seen_rivals | {lane.model}
        lane.rivals, lane.rivals_at = frozenset(rivals) | lane.seen_rivals.intersection(listed), now
        in_the_way = self._rivals_of(lane, now)
        if in_the_way and not (
            self._is_swap_due(turn, in_the_way, now) and not any(r.present(now) for r in in_the_way)
        ):
            self.step_back(turn, now)
            return False
        for model in lane.rivals & self.lanes.keys():
            self.lanes[model].rivals, self.lanes[model].rivals_at = frozenset({lane.model}), now
        turn.is_loading, turn.loads_blindly, lane.loaded_at, lane.rivals = True, is_blind, now, frozenset()
        return True

    def _has_a_load_before_it(self, turn: Turn, listed: Collection[Model]) -> bool:
        """Ollama loads one model at a time, and only afterwards can it be seen what that leaves."""
        unloaded = (lane for lane in self._unloaded(listed) if lane is not turn.lane)
        return any(_loads_first(other, turn) for lane in unloaded for other in (*lane.turns, *lane.heads()))

    def _unloaded(self, listed: Collection[Model]) -> list[Lane]:
        return [lane for lane in self.lanes.values() if lane.model not in listed]

    def send(self, turn: Turn, now: float) -> None:
        if turn.stage is Stage.PLANNED:
            turn.stage, turn.planned_seconds = Stage.SENT, turn.planned_seconds + now - turn.admitted_at
            if not any(each.stage is Stage.SENT for each in turn.lane.turns if each is not turn):
                # Ollama loads for the first that reaches it, whichever of them was planned first.
                for loader in [each for each in turn.lane.turns if each.is_loading]:
                    loader.is_loading, turn.is_loading, turn.loads_blindly = False, True, loader.loads_blindly
            # Ollama has them in the order in which they are sent.
            turn.lane.turns.remove(turn)
            turn.lane.turns.append(turn)
            self._follow(turn.lane, now)

    def hear(self, turn: Turn, now: float) -> None:
        """A line of its reply has come."""
        if turn.spoke_at is None:
            self._start(turn, now)
            turn.spoke_at, turn.is_loading, turn.lane.may_be_wedged = now, False, False
        turn.heard_at, turn.lines = now, turn.lines + 1

    def step_back(self, turn: Turn, now: float, rest_seconds: float = 0) -> None:
        """It takes its old place among its client's requests."""
        self._take_out(turn, now, is_whole=False)
        turn.stage, turn.rests_until, turn.is_loading = Stage.WAITING, now + rest_seconds, False
        turn.waits_since = turn.waits_since if turn.started_at is None else now
        turn.started_at = turn.spoke_at = turn.read_at = None
        waiting = turn.client.waiting
        waiting.insert(next((n for n, each in enumerate(waiting) if each.number > turn.number), len(waiting)), turn)

    def leave(self, turn: Turn, now: float, busy_seconds: float | None) -> None:
        """`busy_seconds` is what Ollama says that a whole reply took, or 0 if it does not say. None for any other."""
        lane = turn.lane
        if turn.stage is Stage.WAITING:
            turn.client.waiting.remove(turn)
        elif busy_seconds and busy_seconds > 1.5 * (now - (turn.started_at or now)) + _OVERLAP_SECONDS:
            # It was running already when it was taken for a spare.
            lane.seen_slots = lane.slots + 1
        self._take_out(turn, now, is_whole=busy_seconds is not None)
        turn.client.habits.out -= 1
        if turn.started_at is not None or busy_seconds is not None or not turn.client.habits.out:
            turn.client.habits.served_at = now

    def _take_out(self, turn: Turn, now: float, is_whole: bool) -> None:
        if turn in turn.lane.turns:
            turn.lane.turns.remove(turn)
        turn.lane.may_be_wedged = not is_whole and (turn.lane.may_be_wedged or turn.spoke_at is not None)
        if turn.started_at is not None or is_whole:
            load_seconds = turn.lane.pace.load_seconds if turn.admitted_at <= turn.lane.loaded_at else 0
            turn.client.habits.note_use(now - (turn.started_at or now), load_seconds, is_whole, now)
            turn.lane.ended_at, turn.lane.last_priority = now, turn.priority
        if turn.spoke_at is not None:
            turn.client.habits.served_at = now

    def _start(self, turn: Turn, now: float) -> None:
        if turn.started_at is None:
            turn.started_at = now
            turn.waited_seconds += max(0, now - turn.waits_since - turn.planned_seconds)
            turn.planned_seconds = 0

    # Who goes next

    def decide(self, now: float, listed: Collection[Model]) -> Moves:
        """`listed` are the models that were loaded at the last look."""
        moves, closed = Moves([], []), set[Model]()
        claims: list[Turn] = []
        moves.recalled.extend(self._see_to_those_behind_a_load(listed))
        for lane in self.lanes.values():
            present = self._follow(lane, now)
            if any(turn.stage is Stage.PLANNED for turn in present):
                # Its rivals have drained for it, and must not fill again while it is planned.
                closed |= lane.rivals
            claims += (head for head in lane.heads() if max(head.rests_until, lane.rests_until) <= now)
            claims += (
                turn for turn in present if turn.stage is Stage.SENT and (turn.is_loading or not turn.started_at)
            )
        claims.sort(key=lambda turn: turn.rank(now))
        firsts: dict[Lane, Turn] = {}
        for turn in claims:
            if turn.is_loading or turn.stage is Stage.WAITING:
                firsts[turn.lane] = turn if turn.is_loading else firsts.get(turn.lane, turn)
        for turn in firsts.values():
            if turn.lane.model in closed:
                continue
            rivals = self._in_the_way_of(turn, listed, now)
            if rivals and (turn.is_loading or self._is_swap_due(turn, rivals, now)):
                closed |= {rival.model for rival in rivals}
                ahead = [each for rival in rivals for each in rival.present(now)]
                moves.recalled.extend(self._clear_the_card_for(turn, ahead, now))
                if not ahead:
                    continue
            if rivals:
                closed.add(turn.lane.model)
            elif not turn.lane.turns:
                # It is weighed again, and what has drained for it must not fill meanwhile.
                closed |= turn.lane.rivals
        for turn in claims:
            if turn.lane.model in closed or turn.stage is Stage.RECALLED:
                continue
            moves.recalled.extend(self._clear_a_slot_for(turn, now))
            if turn.stage is Stage.WAITING and self._has_room_for(turn, now):
                moves.admitted.append(self._admit(turn, now))
            elif turn.stage is Stage.WAITING:
                closed.add(turn.lane.model)
        return moves

    def _follow(self, lane: Lane, now: float) -> list[Turn]:
        """Works out who has a slot, and gives those that are present."""
        present = lane.present(now)
        if begun := [turn.spoke_at for turn in present if turn.spoke_at is not None]:
            overlapping = sum(
                turn.spoke_at is not None and turn.heard_at > max(begun) + _OVERLAP_SECONDS for turn in present
            )
            lane.seen_slots = max(lane.seen_slots, overlapping)
        sent = [turn for turn in present if turn.stage is not Stage.PLANNED]
        free_slots = lane.slots - sum(turn.started_at is not None for turn in sent)
        for turn in [each for each in sent if each.started_at is None and each.stage is Stage.SENT][
            : max(0, free_slots)
        ]:
            self._start(turn, now)
        return present

    def _rivals_of(self, lane: Lane, now: float) -> list[Lane]:
        known = (self.lanes[model] for model in lane.rivals if model in self.lanes)
        return [rival for rival in known if rival.best_priority(now) is not None]

    def _in_the_way_of(self, turn: Turn, listed: Collection[Model], now: float) -> list[Lane]:
        lane = turn.lane
        if turn.is_loading:
            # Ollama may have found that another model must leave, and wait for a pause that a queue never makes.
            takes_no_chance = turn.loads_blindly and turn.priority is Priority.PERSON
            is_late = now - turn.admitted_at > 2 * lane.pace.load_seconds + STALLED_SECONDS
            is_stuck = lane.model not in listed and (takes_no_chance or is_late)
            return [each for each in self.others_with_work(turn, now) if is_stuck and each.model[0] == lane.model[0]]
        rivals = self._rivals_of(lane, now) if turn.stage is Stage.WAITING else []
        arriving = (each for rival in rivals if rival.model not in listed for each in rival.turns)
        is_being_pushed_out = lane.model in listed and any(each.is_loading for each in arriving)
        # The planner may find that a person had better make do than wait.
        is_still_to_be_weighed = turn.priority is Priority.PERSON and not turn.admitted_at
        is_believed = now - lane.rivals_at < _RIVALRY_SECONDS and not is_still_to_be_weighed
        return rivals if is_being_pushed_out or is_believed else []

    def _is_swap_due(self, turn: Turn, rivals: list[Lane], now: float) -> bool:
        lane, priorities = turn.lane, (rival.best_priority(now) for rival in rivals)
        best = min((each for each in priorities if each is not None), default=None)
        heads = [head for rival in rivals for head in rival.heads() if head.rests_until <= now]
        heads += (spare for rival in rivals for spare in rival.present(now) if spare.started_at is None)
        before_it = [head for head in heads if head.rank(now) < turn.rank(now)]
        if any(head.is_overdue(now) for head in before_it):
            return False
        if turn.is_overdue(now) or best is None or turn.priority < best:
            return True
        if turn.priority is Priority.PERSON:
            return not before_it
        swap_seconds = max(lane.pace.load_seconds, *(rival.pace.load_seconds for rival in rivals))
        waited_seconds = now - max(turn.waits_since, lane.ended_at)
        return turn.priority == best and waited_seconds >= _LOADS_IN_A_SHIFT * swap_seconds

    def _has_room_for(self, turn: Turn, now: float) -> bool:
        """One is planned at a time, so that they reach Ollama in order."""
        present = [each for each in turn.lane.present(now) if each.stage is not Stage.RECALLED]
        is_being_planned = any(
            each.stage is Stage.PLANNED
            and each.priority <= turn.priority
            and (each.client is turn.client or now - each.admitted_at < _PLANNING_SECONDS)
            for each in present
        )
        is_being_recalled = any(each.stage is Stage.RECALLED and each.client is turn.client for each in turn.lane.turns)
        slots = max(turn.lane.slots, sum(each.spoke_at is not None for each in present))
        is_quick = 0 < turn.client.habits.usual_seconds < _QUICK_SECONDS
        return len(present) < slots + max(slots, _SPARES_OF_QUICK_WORK if is_quick else 0) and not (
            is_being_planned or is_being_recalled
        )

    def _admit(self, turn: Turn, now: float) -> Turn:
        turn.was_overdue, turn.stage, turn.admitted_at = turn.is_overdue(now), Stage.PLANNED, now
        turn.awaits_a_load = False
        turn.client.waiting.popleft()
        turn.lane.turns.append(turn)
        return turn

    # Who steps back

    def _recall(self, turns: Iterable[Turn]) -> list[Turn]:
        """With their clients' later spares, which would otherwise overtake them."""
        recalled = list(turns)
        for turn in recalled[:]:
            later = (each for each in turn.lane.turns if each.client is turn.client and each.number > turn.number)
            recalled += [
                each
                for each in later
                if each.started_at is None and each.stage is not Stage.RECALLED and each not in recalled
            ]
        for turn in recalled:
            turn.stage, turn.yields = Stage.RECALLED, turn.yields + (turn.started_at is not None)
        return recalled

    def _clear_a_slot_for(self, turn: Turn, now: float) -> list[Turn]:
        present = turn.lane.present(now)
        ahead = present[: present.index(turn)] if turn in present else present
        staying = [each for each in ahead if each.stage is not Stage.RECALLED]
        if len(staying) < turn.lane.slots:
            return []
        spares = [each for each in staying if each.started_at is None and _goes_before(turn, each, now)]
        recalled = self._recall(spares)
        # Hanging up would cancel the load that it needs too.
        yielding = [each for each in staying if each.stage is Stage.SENT and each.started_at and not each.is_loading]
        yielding = [each for each in yielding if _should_yield(each, turn, 0, now) and not _would_be_overtaken(each)]
        if yielding and len(staying) - len(recalled) == turn.lane.slots:
            recalled += self._recall([max(yielding, key=lambda each: each.seconds_left(now))])
        return recalled

    def _clear_the_card_for(self, turn: Turn, ahead: list[Turn], now: float) -> list[Turn]:
        """A reply that yields is of no use while another on its model does not."""
        staying = [each for each in ahead if each.stage is not Stage.RECALLED]
        spares = [each for each in staying if each.started_at is None and not (each.was_overdue or each.is_loading)]
        running = [each for each in staying if each not in spares]
        all_yield = all(
            each.started_at and _should_yield(each, turn, each.lane.pace.load_seconds / 2, now) for each in running
        )
        return self._recall([*spares, *(running if all_yield else ())])

    def _see_to_those_behind_a_load(self, listed: Collection[Model]) -> list[Turn]:
        """Ends their rest with the load. A batch's is called off for a person, who would often push that model out."""
        behind = [head for lane in self.lanes.values() for head in lane.heads() if head.awaits_a_load]
        for head in behind:
            if head.lane.model in listed or not self._has_a_load_before_it(head, listed):
                head.awaits_a_load, head.rests_until = False, 0
        if not any(head.awaits_a_load and head.priority is Priority.PERSON for head in behind):
            return []
        loading = (lane for lane in self._unloaded(listed) if any(turn.is_loading for turn in lane.turns))
        turns = (turn for lane in loading if all(map(_may_be_called_off, lane.turns)) for turn in lane.turns)
        return self._recall(turn for turn in turns if turn.stage is not Stage.RECALLED)

    def move(self, lane: Lane) -> list[Turn]:
        """Recalls all of them, so that their model can be placed again. One yield is kept for a game."""
        turns = [turn for turn in lane.turns if turn.stage is not Stage.RECALLED]
        are_harmless = all(turn.is_harmless_to_stop and turn.yields < MOST_YIELDS_WITH_GAMES - 1 for turn in turns)
        return self._recall(turns if are_harmless else ())

    def is_wedged(self, turn: Turn, now: float) -> bool:
        """Whether it has been silent for far longer than its prompt takes, in a slot that may be lost."""
        seconds = _WEDGED_SECONDS + 5 * turn.prompt_tokens * turn.lane.pace.reading_seconds + turn.silent_seconds
        is_silent = turn.stage is Stage.SENT and turn.spoke_at is None and not turn.is_loading
        return turn.lane.may_be_wedged and is_silent and now - (turn.started_at or now) > seconds

    def empty(self, lane: Lane, now: float) -> list[Turn]:
        """Ollama unloads a model, and so frees its slots, only once no request is waiting for it."""
        lane.may_be_wedged, lane.rests_until = False, now + STALLED_SECONDS
        return self._recall([turn for turn in lane.turns if turn.spoke_at is None and turn.stage is not Stage.RECALLED])

    def make_way(self, request_ids: Collection[str], job_seconds: float | None, now: float) -> list[Turn]:
        """Recalls these for a job that takes this long, or with None for a program that cannot wait, such as a game."""

        def should_yield(turn: Turn) -> bool:
            if turn.started_at is None:
                return True
            if job_seconds is None:
                return turn.resumption() is not Resumption.IS_LOST and turn.yields < MOST_YIELDS_WITH_GAMES
            cost_seconds = job_seconds + turn.lane.pace.load_seconds
            return _is_worth_stopping(
                turn, 1 if turn.priority is Priority.PERSON else _PERSON_WEIGHT, cost_seconds, now
            )

        turns = (turn for lane in self.lanes.values() for turn in lane.turns if turn.stage is Stage.SENT)
        return self._recall([turn for turn in turns if turn.id in request_ids and should_yield(turn)])


def _goes_before(turn: Turn, spare: Turn, now: float) -> bool:
    """Among people, a small difference in what they have had is no reason to call one back."""
    if spare.was_overdue or spare.client is turn.client or spare.is_loading:
        return False
    if turn.is_overdue(now) or turn.priority < spare.priority:
        return True
    is_among_people = turn.priority is spare.priority is Priority.PERSON
    return is_among_people and 2 * turn.rank(now)[1] + _LEAST_SAVED_SECONDS / 2 < spare.rank(now)[1]


def _loads_first(other: Turn, turn: Turn) -> bool:
    is_before_a_batch = other.priority is Priority.PERSON and turn.priority is Priority.BATCH and not turn.was_overdue
    return other.is_loading or is_before_a_batch


def _may_be_called_off(turn: Turn) -> bool:
    is_unheard = turn.spoke_at is None and turn.is_harmless_to_stop
    return turn.priority is Priority.BATCH and is_unheard and turn.yields < MOST_YIELDS and not turn.was_overdue


def _would_be_overtaken(turn: Turn) -> bool:
    later = (each for each in turn.lane.turns if each.client is turn.client and each.number > turn.number)
    return turn.spoke_at is None and any(each.started_at for each in later)


def _should_yield(running: Turn, to: Turn, extra_seconds: float, now: float) -> bool:
    is_for_a_person = to.priority is Priority.PERSON and running.priority is not Priority.PERSON
    return (
        is_for_a_person and not running.was_overdue and _is_worth_stopping(running, _PERSON_WEIGHT, extra_seconds, now)
    )


def _is_worth_stopping(turn: Turn, weight: float, extra_seconds: float, now: float) -> bool:
    is_harmless = turn.is_harmless_to_stop and turn.yields < MOST_YIELDS
    seconds = turn.seconds_left(now)
    return (
        is_harmless
        and seconds > _LEAST_SAVED_SECONDS
        and weight * seconds > turn.seconds_to_resume(now) + extra_seconds
    )
