"""What a game is expected to take, run by run."""

import pytest

from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.state.view import MachineView
from gpu_scaler.serve.needs import Games, Run
from gpu_scaler.serve.takings import Takings
from rig.card import GIB, MIB
from rig.world import World

CARD = 12 * GIB


def started(games):
    return Run(0, 0, games.need_bytes.get("fox"), "fox" in games.peaks_bytes, CARD)


def after(*runs, games=None):
    """Each run is what it took, and for how long."""
    games = games or Games()
    for size, seconds in runs:
        (run := started(games)).note(size, 1)
        run.teach(games, "fox", seconds)
    return games


def expected(games, held, at):
    (run := started(games)).note(held, 1)
    return run.expected_bytes(at) / GIB


@pytest.mark.parametrize("held", [0, 100 * MIB])
@pytest.mark.parametrize("games", [Games(), Games(need_bytes={"fox": 8 * GIB})], ids=["new", "wrongly learned"])
def test_a_program_that_takes_next_to_nothing_gets_nothing_within_a_minute(games, held):
    assert expected(games, held, 1) > 8
    assert expected(games, held, 50) == 0


@pytest.mark.parametrize(
    ("held", "at", "gib"),
    [(8 * GIB, 5, 12), (8 * GIB, 12, 8.8), (GIB, 12, 12), (GIB, 50, 8), (GIB, 601, 1.1), (400 * MIB, 601, 0)],
)
def test_a_first_run_gets_what_it_takes_once_it_is_past_its_menu(held, at, gib):
    assert expected(Games(), held, at) == pytest.approx(gib)


@pytest.mark.parametrize("runs", [[(GIB, 30)], [(4 * GIB, 120)], [(GIB, 3600)], [(GIB, 30)] * 3, [(0, 3600)]])
def test_a_first_run_that_ends_in_the_menu_does_not_leave_the_next_short(runs):
    assert expected(after(*runs), 0, 1) == 12


@pytest.mark.parametrize(
    ("runs", "gib"),
    [
        ([(8 * GIB, 20)], 8.8),
        ([(GIB, 3600)] * 2, 1.1),
        ([(0, 3600)] * 2, 0),
        ([(8 * GIB, 3600), (GIB, 30), (GIB, 3600)], 8.8),
        ([(10 * GIB, 3600), *[(7 * GIB, 3600)] * 3], 7.7),
    ],
)
def test_later_runs_get_the_most_that_the_last_three_took(runs, gib):
    assert expected(after(*runs), 0, 1) == pytest.approx(gib)


def test_a_known_game_that_is_slow_to_start_keeps_its_room_but_not_for_good():
    games = after((8 * GIB, 3600))
    assert [expected(games, 0, at) for at in (300, 601)] == pytest.approx([8.8, 0])


def test_a_size_that_was_learned_wrongly_is_mended():
    assert after((7 * GIB, 20), games=Games(need_bytes={"fox": 11 * GIB})).need_bytes == {"fox": 7 * GIB}
    assert expected(Games(need_bytes={"fox": 11 * GIB}), 2 * GIB, 601) == pytest.approx(2.2)
    assert expected(Games(need_bytes={"fox": 14 * GIB}), 7 * GIB, 20) == pytest.approx(7.7)


def test_a_size_from_before_that_a_run_bears_out_stays():
    assert after((GIB, 3600), games=Games(need_bytes={"fox": GIB})).need_bytes == {"fox": GIB}


@pytest.mark.parametrize("games", [Games(), after((8 * GIB, 3600))], ids=["new", "known"])
@pytest.mark.parametrize("left_at", [100, 3000])
@pytest.mark.parametrize(("left", "gib"), [(300 * MIB, 0), (900 * MIB, 0), (2 * GIB, 8.8)])
def test_a_launcher_does_not_keep_its_games_room_but_a_menu_does(games, left_at, left, gib):
    (run := started(games)).note(8 * GIB, 1)
    for second in range(50):
        run.note(left, left_at + second)
    assert run.expected_bytes(left_at + 50) / GIB == pytest.approx(gib)
    run.note(7 * GIB, left_at + 60)
    assert run.expected_bytes(left_at + 60) / GIB == pytest.approx(8.8)


def test_a_model_that_has_left_ollamas_list_but_not_yet_the_card_is_not_put_down_to_a_game():
    world, takings = World(total=12 * GIB), Takings()
    takings.runs["fox"] = run = Run(0, 0)
    model = Resident("other:latest", "digest", 3 * GIB, 3 * GIB, 4096, 0)
    for now, (other, models) in enumerate([(0, [model]), (8, [model]), (11, []), (8, []), (8, [])]):
        world.other, world.neighbours = other * GIB, models
        takings.measure(MachineView(world.ledger, world.observation(), world.request(), world.now), {}, now)
    assert 8 * GIB <= run.peak_bytes < 9.5 * GIB
