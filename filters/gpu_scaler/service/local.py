"""The controller that decides in this process: it carries out orders, reports, and undoes its work."""

import asyncio
import time
from dataclasses import replace
from functools import partial

from gpu_scaler.background import giving_way
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.planner.advice import explanation_of, state_in_words
from gpu_scaler.core.planner.costs import speeds_of
from gpu_scaler.core.settings.priorities import Priority
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import AN_ADMIN, BY_HAND, OF_A_PROGRAM, holds_of
from gpu_scaler.core.state.ledger import Cause, HoldKind, Placement
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.commands import Order, OrderResult, room_after
from gpu_scaler.core.steps.events import IDLE_UNLOAD_SECONDS, Claimed, Event, Released, Reported, RoomWanted, Unpinned
from gpu_scaler.core.steps.measure import running_placement
from gpu_scaler.core.steps.preempt import promise_in_words
from gpu_scaler.faults import failing_open, log
from gpu_scaler.page.digest import Digest
from gpu_scaler.page.report import LoadedModel, Problem, Promise, Report, ServerReport, Waiting
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.findings import about_a_server, stays_slow
from gpu_scaler.service.machine import Server
from gpu_scaler.service.placer import Asked, LocalPlacer
from gpu_scaler.service.protocol import ReportWanted
from gpu_scaler.service.turns import PATIENCE_SECONDS

_STORE_SECONDS = 6


class LocalController:
    def __init__(self, server: Server, valves: AdminValves, runs_in_serve: bool) -> None:
        self._server, self._valves, self._runs_in_serve = server, valves, runs_in_serve
        self.ledger_name = server.machine.key

    def placer(self, asked: Asked, executor: Executor) -> LocalPlacer:
        return LocalPlacer(asked, executor)

    async def take_valves(self) -> None:
        """It was made with them."""

    async def obey(self, order: Order) -> OrderResult:
        valves, executor = self._valves, Executor.for_the_cards(order.owner, self._valves, self._server)
        unusable = f"the state in {executor.machine.store.backend.name} cannot be written just now"
        if not order.releases:
            return await _end_of_an_order(executor, unusable)
        if not valves.share_gpu or valves.observe_only:
            name, state = ("observe_only", "on") if valves.observe_only else ("share_gpu", "off")
            return OrderResult(f"{valves.in_words(name)} is {state}.")
        is_run = order.owner != BY_HAND
        purpose = "a game or another program" if is_run else AN_ADMIN
        claim = Claimed(executor.request, HoldKind.ORDER, order.size_bytes, purpose, order.seconds)
        await executor.look()
        is_news = not (is_run and order.owner in (await executor.view()).ledger.holds)
        claim = replace(claim, is_one_program=is_run, is_running=order.is_running)
        is_stored = await _is_stored(executor, claim, _STORE_SECONDS / 2)
        await executor.play(
            RoomWanted(executor.request, time.time() + (PATIENCE_SECONDS if is_news else 0), True, is_news)
        )
        result = room_after(await executor.view(), [executor.server.key, *executor.machine.servers], order)
        note = f"{unusable}, so this ends as soon as it can be. Send it again then."
        return result if is_stored else replace(result, notes=(*result.notes, note))

    async def report(self, wanted: ReportWanted) -> Report:
        server, name = self._server, wanted.known_as or self._server.key
        report, slow = await _as_it_is_now(server, self._valves, name)
        report = replace(report, behind=server.key if self._runs_in_serve else "")
        executor = Executor.for_the_cards("", self._valves, server)
        if not report.error:
            await executor.look()
        await executor.play(Reported(executor.request))
        now, ledger = time.time(), (await executor.view()).ledger
        findings = [*about_a_server(replace(report, url=name), server, ledger, now, self._runs_in_serve), *slow]
        digest = Digest(now - wanted.seconds, now, wanted.most)
        if not await server.journal.read(now - wanted.seconds, digest.add):
            text = f"Part of the history of {name} could not be read, so the picture and the counts lack it"
            findings.append(Problem(text, f"Ask again. If that stays, check {server.machine.store.backend.name}."))
        return Report(0, 0, [await giving_way(partial(digest.fill_in, report))], "", weaknesses=findings)

    async def stand_down(self) -> None:
        """A request with no num_gpu takes whatever is loaded, so a lowered model would stay so while in use."""
        server = self._server
        state = (await server.machine.ledger(server)).servers[server.key]
        for row in () if self._valves.observe_only else await server.machine.residents(server):
            placement = state.placement_of(row)
            if placement and placement.is_partial and placement.is_lowered and placement.cause is not Cause.USER:
                log.info("GPU Scaler: %s on %s: unloading it, since the filter is off", row.name, server.key)
                await server.unload(row.name, IDLE_UNLOAD_SECONDS)
            elif row.name in state.long_stays:
                await unpin(self._valves, server, row.name)


async def unpin(valves: AdminValves, server: Server, model: str) -> None:
    executor = Executor.for_the_cards("", valves, server, model)
    await executor.look(reads=False)
    await executor.play(Unpinned(executor.request))


async def _is_stored(executor: Executor, event: Event, seconds: float) -> bool:
    """What reaches only this worker's copy is undone when the store is back, so it tries for a while."""
    store, deadline = executor.machine.store, time.monotonic() + seconds
    while True:
        store.try_again()
        await executor.play(event)
        if not store.is_out or time.monotonic() >= deadline:
            return not store.is_out
        await asyncio.sleep(0.5)


async def _end_of_an_order(executor: Executor, unusable: str) -> OrderResult:
    if not await _is_stored(executor, Released(executor.request), _STORE_SECONDS):
        return OrderResult(f"{unusable}. Send it again.")
    others = holds_of((await executor.view()).ledger, *OF_A_PROGRAM).values()
    notes = tuple(f"{promise_in_words(hold)}, until that ends." for hold in others if hold.size_bytes)
    return OrderResult(notes=notes, is_still_set_aside=bool(notes))


async def _as_it_is_now(server: Server, valves: AdminValves, name: str) -> tuple[ServerReport, list[Problem]]:
    """With a finding for each model that is slow, in which the server has this name."""
    ledger = (await Executor.for_the_cards("", valves, server).view()).ledger
    state = ledger.servers[server.key]
    sampler = server.machine.sampler if server.machine.trusts_its_sensor else None
    cards = (await sampler.read(patient=True) if sampler else None) or ()
    report = ServerReport(
        server.key,
        cards=cards,
        sensor=str(server.machine.source),
        notes=state.notes,
        weighings=state.weighings,
        vram_bytes=server.vram_bytes,
        speeds=speeds_of(state, cards) if state.gpu_slowness or state.ram_slowness else None,
        waiting=_waiting_for(server),
        promises=[
            Promise(promise_in_words(hold), hold.until if owner == BY_HAND else None)
            for owner, hold in holds_of(ledger, *OF_A_PROGRAM).items()
            if hold.size_bytes
        ],
    )
    try:
        version, residents = await server.client.version(), await server.machine.residents(server, is_awaited=True)
    except UpstreamError as error:
        return replace(report, error=str(error)), []
    models, findings = [], []
    for row in residents:
        await (executor := Executor.for_the_cards("", valves, server, row.name)).look()
        view = await executor.view()
        placement = await asyncio.to_thread(running_placement, view, row)
        models.append(_loaded_model(view, row, placement))
        with failing_open("cannot tell why a model is slow"):
            findings += await asyncio.to_thread(_why_it_is_slow, view, placement, name)
    return replace(report, version=version, models=models), findings


def _waiting_for(server: Server) -> list[Waiting]:
    turns, now = [turn for turn in server.machine.queue.waiting() if turn.lane.model[0] == server.key], time.monotonic()
    lanes = {lane: [turn for turn in turns if turn.lane is lane] for lane in {turn.lane for turn in turns}}
    return [
        Waiting(
            lane.model[1],
            len(own),
            sum(turn.priority is Priority.PERSON for turn in own),
            round(now - min(turn.waits_since for turn in own), 1),
        )
        for lane, own in lanes.items()
    ]


def _loaded_model(view: ModelView, row: Resident, placement: Placement) -> LoadedModel:
    sizing = view.sizing(placement.options)
    lists_only_its_draft = sizing and sizing.pricing.settings.draft_bytes
    return LoadedModel(
        name=row.name,
        layers=placement.layers_without_experts or placement.layers if placement.is_sized else None,
        total_layers=placement.total_layers if placement.is_sized else None,
        context=placement.context,
        vram_bytes=sizing.pricing.estimate(placement.layers).gpu_bytes
        if sizing and lists_only_its_draft
        else row.vram_bytes,
        pinned=not (view.resident or row).names.isdisjoint(view.valves.pins),
        experts_in_ram=placement.layers_without_experts > 0,
    )


def _why_it_is_slow(view: ModelView, placement: Placement, url: str) -> list[Problem]:
    """In the words of its status line. Nothing is known of why another client's load is as it is."""
    model = view.request.model
    if not placement.is_partial or placement.cause is Cause.USER or view.state.is_only_a_helper:
        return []
    if not (view.observation.reading or view.observation.vram_bytes or placement.is_lowered):
        return [stays_slow(model, url)]
    if not (view.running and (explanation := explanation_of(view, placement)).slowness):
        return []
    remedy = "".join(f"{sentence}. " for sentence in (explanation.remedy, explanation.details) if sentence).strip()
    return [Problem(f"{model} on {url} is slow. {state_in_words(placement, explanation)}", remedy)]
