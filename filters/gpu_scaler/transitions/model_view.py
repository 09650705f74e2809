"""The part of a server's state, and of an observation, that concerns one request's model."""

from dataclasses import replace

from gpu_scaler.core.cards import Reading
from gpu_scaler.core.model import Resident, RunnerOptions
from gpu_scaler.core.observation import Observation
from gpu_scaler.core.phase import Phase, phase_of
from gpu_scaler.core.request import Request
from gpu_scaler.core.sizing import Sizing
from gpu_scaler.core.state import ModelState, Placement, ServerState
from gpu_scaler.policy.facts import Neighbour
from gpu_scaler.transitions.neighbours import as_neighbour
from vram_estimator.settings import Settings
from vram_estimator.units import GIB

# (least VRAM, Ollama's default context)
_DEFAULT_CONTEXTS = ((47 * GIB, 262144), (23 * GIB, 32768), (0, 4096))


def _key_of(server: ServerState, name: str, files: str) -> str:
    known = (key for key, state in server.models.items() if (state.digest == files if files else name in state.names))
    return next(known, name)


class ModelView:
    def __init__(self, server: ServerState, observation: Observation, request: Request, now: float) -> None:
        self.server, self.observation, self.request, self.now = server, observation, request, now
        self.valves, self.description = request.valves, observation.model.description
        self.key = _key_of(server, request.model, self.description.files)
        self.state = server.models.setdefault(self.key, ModelState())
        self.resident = observation.row_of(request.model)

    @property
    def phase(self) -> Phase:
        return phase_of(self.server, self.key, self.resident, self.request.id)

    @property
    def is_shared(self) -> bool:
        """Whether another request is using the model."""
        return bool(self.state.leases.keys() - {self.request.id})

    @property
    def reading(self) -> Reading | None:
        """A card that Ollama was seen to pass over counts as having no room."""
        reading, used = self.observation.reading, self.state.cards_used
        if not reading or all(used.values()):
            return reading
        return tuple(
            card if used.get(card.id, True) else replace(card, total_bytes=1, free_bytes=0) for card in reading
        )

    def in_force(self, placement: Placement) -> Placement | None:
        """The stored copy of a placement, unless another has replaced it."""
        stored = self.state.placement
        return stored if stored and stored.epoch == placement.epoch else None

    def context_of(self, options: RunnerOptions) -> int:
        given = options.get("num_ctx")
        if given and given > 0:
            return min(given, 1 << 24)
        if known := self.state.default_context or self.valves.typed.default_context:
            return known
        vram = sum(card.total_bytes for card in self.reading or ()) or self.observation.vram_bytes
        return next(context for least, context in _DEFAULT_CONTEXTS if vram >= least)

    def reuses(self, placement: Placement, options: RunnerOptions) -> bool:
        """Whether a request with these options needs no reload. Naming the default context is like naming none."""

        def spelled_out(given: RunnerOptions) -> RunnerOptions:
            return given | {"num_ctx": self.context_of(given)}

        return spelled_out(placement.options) == spelled_out(options)

    def sizing(self, options: RunnerOptions) -> Sizing | None:
        """None if the model's header cannot be read. What was learned from loads overrules the valves."""
        model, valves, learned = self.observation.model, self.valves, self.state.calibration
        if not self.description.profile:
            return None
        stated_flash = {"on": True, "off": False}.get(valves.flash_attention)
        settings = Settings(
            context=self.context_of(options),
            batch=min(1 << 20, max(0, options.get("num_batch", 0))) or None,
            parallel=learned.parallel if learned else valves.parallel_slots,
            flash_attention=learned.flash_attention if learned else stated_flash,
            kv_cache_type=learned.kv_cache_type if learned else valves.kv_cache_type,
            ollama_version=model.ollama_version,
            predicted_tokens=options.get("draft_num_predict", 0),
            under_ollama=True,
            main_gpu=options["main_gpu"] if options.get("main_gpu", -1) >= 0 else None,
            draft_bytes=self.draft_bytes(options),
        )
        return model.sizing(settings, learned.overhead_bytes if learned else None, self._reserve_bytes())

    def draft_bytes(self, options: RunnerOptions) -> int:
        """Of a draft model in a file of its own. /api/ps lists that in place of the model, and nothing else tells."""
        profile = self.description.profile
        if not (profile and profile.has_unseen_draft) or options.get("draft_num_predict") == 0:
            return 0
        last = self.state.placement
        is_loaded_without_it = last is not None and last.options.get("draft_num_predict") == 0
        listed_bytes = self.resident.vram_bytes if self.resident and not is_loaded_without_it else 0
        return listed_bytes or self.state.draft_bytes

    def _reserve_bytes(self) -> int | None:
        typed = self.valves.typed
        stated = typed.fit_target_bytes if self.observation.model.engine.fits_itself else typed.gpu_overhead_bytes
        return self.state.reserve_bytes if stated is None else stated

    def neighbours(self) -> tuple[Neighbour, ...]:
        rows = self.observation.residents
        return tuple(self._neighbour(row) for row in rows if self.request.model not in row.names)

    def all_models(self) -> tuple[Neighbour, ...]:
        """As a model that is not loaded finds them."""
        return tuple(map(self._neighbour, self.observation.residents))

    @property
    def neighbour_bytes(self) -> int:
        return sum(neighbour.most_bytes for neighbour in self.neighbours())

    def _neighbour(self, row: Resident) -> Neighbour:
        return as_neighbour(self.server, self.observation, self.valves, self.now, row)
