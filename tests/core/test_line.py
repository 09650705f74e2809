"""The line, before an Ollama in memory that serves in order of arrival and knows nothing of it."""

import random
from dataclasses import dataclass, field

import pytest

from gpu_scaler.core.queue.clients import Caller
from gpu_scaler.core.queue.lanes import PATIENCE_SECONDS, Pace, Resumption, Stage
from gpu_scaler.core.queue.line import MOST_YIELDS, Line
from gpu_scaler.core.settings.priorities import Priority
from gpu_scaler.core.settings.valves import AdminValves

TICK, LOAD_SECONDS = 0.25, 4
A, B, SMALL = (("ollama", name) for name in ("a", "b", "small"))
RIVALS = {A: {B}, B: {A}, SMALL: set()}


@dataclass(eq=False)
class Request:
    client: str
    model: tuple
    seconds: float
    resumption: Resumption
    came_at: float
    turn: object = None
    done_seconds: float = 0
    began_at: float | None = None
    ended_at: float | None = None


@dataclass
class Simulation:
    slots: int = 1
    now: float = 1000
    line: Line = field(default_factory=Line)
    requests: list = field(default_factory=list)
    # By model, when it has loaded or will have.
    loaded: dict = field(default_factory=dict)
    sent: list = field(default_factory=list)
    loads: int = 0

    def ask(self, client, model, seconds, resumption=Resumption.GOES_ON, priority=None):
        self.requests.append(request := Request(client, model, seconds, resumption, self.now))
        request.turn = self.line.join(str(len(self.requests)), Caller(client).stated(priority), model, self.now)
        request.turn.resumption = lambda: resumption if request.done_seconds else Resumption.STARTS_AGAIN
        request.turn.request, request.turn.lane.pace = request, Pace(1, LOAD_SECONDS)
        return request

    def _follow_the_line(self):
        listed = {model for model, at in self.loaded.items() if at <= self.now}
        moves = self.line.decide(self.now, listed)
        for turn in moves.recalled:
            self.sent.remove(turn.request)
            self.line.step_back(turn, self.now)
        # Hanging up cancels a load.
        wanted = listed | {request.model for request in self.sent}
        self.loaded = {model: at for model, at in self.loaded.items() if model in wanted}
        for turn in moves.admitted:
            model = turn.request.model
            if model in self.loaded or self.line.may_load(turn, RIVALS[model] & listed, listed, False, self.now):
                self.line.send(turn, self.now)
                self.sent.append(turn.request)
        return moves.admitted or moves.recalled

    def tick(self):
        assert not all(self._follow_the_line() for _ in range(50)), "the line does not come to rest"
        self.now += TICK
        for model in RIVALS:
            own = [request for request in self.sent if request.model == model]
            is_kept_out = any(request.model in RIVALS[model] & self.loaded.keys() for request in self.sent)
            if own and model not in self.loaded and not is_kept_out:
                self.loaded = {name: at for name, at in self.loaded.items() if name not in RIVALS[model]}
                self.loaded[model], self.loads = self.now + LOAD_SECONDS, self.loads + 1
            for request in own[: self.slots] if self.loaded.get(model, self.now + 1) <= self.now else ():
                self._write(request)

    def _write(self, request):
        request.began_at, request.done_seconds = request.began_at or self.now, request.done_seconds + TICK
        self.line.hear(request.turn, self.now)
        if request.done_seconds >= request.seconds:
            request.ended_at = self.now
            self.sent.remove(request)
            self.line.leave(request.turn, self.now, 0)

    def run(self, seconds):
        for _ in range(int(seconds / TICK)):
            self.tick()


@pytest.mark.parametrize("seed", range(12))
def test_every_request_is_served_within_the_bound_whatever_the_others_do(seed):
    """The bound of the manual: two minutes, and then a turn and a load for each other client."""
    rng = random.Random(seed)
    world, longest_seconds = Simulation(rng.choice([1, 1, 3])), rng.choice([2, 10])
    habits = {
        f"client {number}": (
            rng.choice([A, A, B, SMALL]),
            rng.choice([1, 1, 2, 20]),
            rng.choice([None, None, *Priority]),
        )
        for number in range(rng.randint(3, 7))
    }
    strangers_per_tick, served_at = rng.choice([0, 0, 0.05]), {}
    for number in range(int(700 / TICK)):
        for client, (model, out, priority) in habits.items():
            if sum(each.client == client and not each.ended_at for each in world.requests[-400:]) < out:
                world.ask(client, model, rng.uniform(0.3, longest_seconds), rng.choice(list(Resumption)), priority)
        if rng.random() < strangers_per_tick:
            world.ask(f"stranger {number}", rng.choice([A, B]), 1)
        world.tick()
        served_at |= {client: served_at.get(client, world.now) for client in habits}
        served_at |= {each.client: world.now for each in world.sent if each.began_at and each.client in habits}
        others = {each.client for each in world.requests[-400:] if not each.ended_at}
        bound = PATIENCE_SECONDS + len(others) * (longest_seconds + LOAD_SECONDS + 1)
        assert world.now - min(served_at.values()) <= bound
    world.run(3000)
    assert all(request.ended_at for request in world.requests)
    assert max(request.turn.yields for request in world.requests) <= MOST_YIELDS
    for client in habits:
        starts = [request.began_at for request in world.requests if request.client == client]
        assert starts == sorted(starts)


@pytest.mark.parametrize("model", [A, B])
@pytest.mark.parametrize(
    ("resumption", "yields"), [(Resumption.GOES_ON, 1), (Resumption.THINKS_AGAIN, 0), (Resumption.IS_LOST, 0)]
)
def test_a_long_background_reply_yields_to_a_person_only_if_nothing_is_lost(model, resumption, yields):
    world = Simulation()
    batch = world.ask("batch", A, 60, resumption, Priority.BATCH)
    world.run(20)
    person = world.ask("person", model, 1)
    world.run(100)
    assert batch.turn.yields == yields and (person.ended_at < batch.ended_at) == bool(yields)


def test_a_persons_reply_yields_to_no_other_person():
    world = Simulation()
    first = world.ask("ann", A, 60)
    world.run(20)
    second = world.ask("bob", A, 1)
    world.run(60)
    assert first.ended_at < second.began_at


def test_a_reply_yields_to_a_short_job_but_not_to_a_long_one_and_always_to_a_game():
    for job_seconds, yields in ((5, 1), (200, 0), (None, 1)):
        world = Simulation()
        reply = world.ask("ann", A, 100)
        world.run(30)
        assert len(world.line.make_way({reply.turn.id}, job_seconds, world.now)) == yields


def test_nothing_is_held_back_while_a_slot_is_free_or_the_card_has_room():
    world = Simulation(slots=8)
    batch = [world.ask("batch", A, 10) for _ in range(24)]
    other = world.ask("another batch", SMALL, 1, priority=Priority.BATCH)
    world.run(12)
    assert other.ended_at and sum(each.began_at is not None for each in batch) == 8


def test_a_reply_that_its_client_does_not_read_holds_up_nobody():
    world = Simulation()
    for _ in range(2):
        turn = world.line.join("", Caller("slow"), A, world.now)
        world.line.decide(world.now, {A})
        world.line.send(turn, world.now)
        turn.read_at = world.now
    third = world.line.join("", Caller("slow"), A, world.now)
    assert not world.line.decide(world.now + 1, {A}).admitted
    assert world.line.decide(world.now + 3, {A}).admitted == [third] and third.stage is Stage.PLANNED


@pytest.mark.parametrize(
    ("reply_seconds", "pause_seconds", "priority"),
    [(5, 0.5, Priority.BATCH), (20, 10, Priority.PERSON), (0.25, 1, Priority.PERSON)],
    ids=["an agent", "a chat", "autocomplete"],
)
def test_a_client_is_told_by_its_behaviour(reply_seconds, pause_seconds, priority):
    world = Simulation(loaded={A: 0})
    for _ in range(30):
        world.ask("client", A, reply_seconds)
        world.run(reply_seconds + pause_seconds)
    assert world.ask("client", A, 1).turn.priority is priority


def test_a_rule_names_a_client_before_a_model_as_people_type_it():
    rules = AdminValves(priorities=" Llama3.2 = Person;\nPaperless-AI=BACKGROUND , 10.0.0.7 = low;").typed.priorities

    def priority(model, *labels):
        caller = Caller("name").under(rules, model, labels)
        return caller.priority if caller.is_stated else None

    assert priority("llama3.2:latest", "curl/8") is Priority.PERSON
    assert priority("llama3.2", "paperless-ai/3.0 (Linux)") is priority("other", "10.0.0.7") is Priority.BATCH
    assert priority("other", "10.0.0.70") is None
    assert "write person or background" in AdminValves(priorities="tagger = last").mistakes[0]


def test_a_title_that_reaches_ollama_before_the_chat_that_was_planned_first_is_not_hung_up_on():
    line = Line()
    chat = line.join("chat", Caller("ann", is_known=True), A, 999)
    assert line.decide(999, ()).admitted == [chat] and line.may_load(chat, (), (), False, 999)
    title = line.join("title", Caller("titles", Priority.TASK, is_known=True), A, 1000)
    assert line.decide(1000, ()).admitted == [title] and line.may_load(title, (), (), False, 1000)
    line.send(title, 1000)
    line.send(chat, 1000.2)
    assert [line.decide(1000 + seconds, ()).recalled for seconds in (1, 2, 3, 4)] == [[]] * 4


def test_a_model_that_has_drained_for_a_person_gets_no_work_while_that_request_is_planned():
    world = Simulation(loaded={A: 0})
    running, _ = (world.ask(name, A, 2, Resumption.IS_LOST, Priority.BATCH) for name in ("one", "two"))
    world.run(1)
    person = world.ask("person", B, 1)
    while not running.ended_at:
        world.tick()
    assert world.line.decide(world.now, {A}).admitted == [person.turn]
    assert world.line.decide(world.now + 0.1, {A}).admitted == []


def test_a_batch_begins_no_load_while_a_person_needs_one():
    world = Simulation(loaded={A: 0})
    world.ask("ann", A, 10)
    world.run(1)
    person, batch = world.ask("bob", B, 1), world.ask("batch", SMALL, 1, priority=Priority.BATCH)
    world.run(30)
    assert person.began_at < batch.began_at


@pytest.mark.parametrize(("gap_seconds", "priority"), [(0, Priority.BATCH), (1.5, Priority.PERSON)])
def test_requests_that_pile_up_only_because_they_are_kept_waiting_are_no_batch(gap_seconds, priority):
    world = Simulation(loaded={A: 0})
    world.ask("ann", A, 30)
    world.run(1)
    for _ in range(6):
        request = world.ask("autocomplete", B, 1)
        world.run(gap_seconds)
    assert request.turn.priority is priority


def test_a_batchs_load_is_called_off_for_a_persons():
    world = Simulation()
    batch = world.ask("batch", A, 1, priority=Priority.BATCH)
    world.run(1)
    person = world.ask("person", SMALL, 1)
    world.run(20)
    assert person.began_at < batch.began_at and batch.turn.yields == 1


def test_a_model_with_two_slots_and_long_replies_drains_for_a_person():
    world = Simulation(slots=2, loaded={A: 0})
    for number in range(20):
        world.ask("batch", A, 20 if number else 7, Resumption.IS_LOST, Priority.BATCH)
    world.run(10)
    person = world.ask("person", B, 1)
    world.run(20 + LOAD_SECONDS)
    assert person.began_at


def test_a_client_whose_requests_all_fail_unheard_is_not_overdue_for_ever():
    line = Line()
    first, second = (line.join("", Caller("pool"), A, 1000) for _ in range(2))
    now = 1000 + PATIENCE_SECONDS
    assert line.decide(now, {A}).admitted == [first] and first.was_overdue
    line.send(first, now)
    first.started_at = now
    line.leave(first, now + 1, None)
    assert not second.is_overdue(now + 1)


def test_a_request_behind_another_models_load_rests_until_that_ends():
    world = Simulation()
    world.ask("ann", A, 10)
    world.tick()
    voice, admissions = world.ask("voice", SMALL, 1), set()
    while not voice.began_at:
        world.tick()
        admissions.add(voice.turn.admitted_at)
    assert len(admissions) <= 3 and voice.turn.admitted_at == world.loaded[A]


def test_a_model_that_was_once_pushed_out_does_not_wait_while_its_old_rival_reads_a_prompt():
    world = Simulation()
    world.ask("voice", A, 1)
    world.run(6)
    world.ask("ann", B, 1)
    world.run(60)
    line, now = world.line, world.now
    chat = world.ask("ann", B, 1).turn
    assert line.decide(now, set()).admitted == [chat] and line.may_load(chat, set(), set(), False, now)
    line.send(chat, now)
    # It has been loaded in RAM this time, and has not said a word yet.
    voice = world.ask("voice", A, 1).turn
    assert line.decide(now + 10, {B}).admitted == [voice] and line.may_load(voice, set(), {B}, False, now + 10)
