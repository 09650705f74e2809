"""Everything that the filter needs of Open WebUI. No other module imports it.

Its internals differ by version: functions became asynchronous, and the settings moved into a table.
"""

import asyncio
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from gpu_scaler.store import Backend, RedisBackend, SqliteBackend

Emitter = Callable[[dict[str, Any]], Awaitable[None]]


@dataclass(frozen=True)
class Connection:
    url: str
    key: str | None
    config: Mapping[str, Any]

    @property
    def is_enabled(self) -> bool:
        return bool(self.config.get("enable", True))

    @property
    def prefix(self) -> str:
        """What Open WebUI puts before the names of this connection's models."""
        return f"{prefix}." if (prefix := self.config.get("prefix_id")) else ""


async def call_host(function: Callable[..., Any], *args: Any) -> Any:
    """Runs something that uses Open WebUI's database: off the event loop if it is synchronous, and always to its end.

    A query that Stop cancels leaves its cursor open in the pool, and later writes there get "database is locked".
    """
    is_async = inspect.iscoroutinefunction(function)
    return await asyncio.shield(function(*args) if is_async else asyncio.to_thread(function, *args))


def _app() -> Any:
    return sys.modules["open_webui.main"].app


def ollama_router() -> ModuleType:
    import open_webui.routers.ollama as router

    return router  # type: ignore[no-any-return]


def modules_that_hold(name: str) -> list[ModuleType]:
    """The one that defines this function, and those that import it by name."""
    names = ("retrieval.utils", "routers.images", "tools.builtin", "utils.middleware", "utils.chat")
    modules = (sys.modules.get(f"open_webui.{module}") for module in names)
    return [module for module in modules if module and hasattr(module, name)]


def is_on_the_main_loop() -> bool:
    """Older versions embed an upload on a loop of its own, where the filter's connections cannot be used."""
    return threading.current_thread() is threading.main_thread()


def state_files() -> tuple[Path, Path]:
    """Where version 0.1.0 kept the state, and where it belongs."""
    import open_webui.config as config
    import open_webui.env as env

    within = Path("gpu_scaler/state.sqlite3")
    return Path(config.CACHE_DIR) / "functions" / within, Path(env.DATA_DIR) / within


def state_backend() -> Backend:
    import open_webui.env as env

    if redis := getattr(_app().state, "redis", None):
        return RedisBackend(redis, f"{getattr(env, 'REDIS_KEY_PREFIX', 'open-webui')}:gpu_scaler:")
    former, path = state_files()
    return SqliteBackend(path, former=former)


def certificate_check() -> Any:
    import open_webui.env as env

    return getattr(env, "AIOHTTP_CLIENT_SESSION_SSL", True)


def request_seconds() -> float | None:
    """How long Open WebUI waits for Ollama. None is for ever."""
    import open_webui.env as env

    return getattr(env, "AIOHTTP_CLIENT_TIMEOUT", None) or None


def meter() -> Any:
    """Open WebUI sets the global provider if ENABLE_OTEL and ENABLE_OTEL_METRICS are on."""
    from opentelemetry import metrics

    return metrics.get_meter("gpu_scaler")


def http_error(status: int, detail: object) -> Exception:
    from fastapi import HTTPException

    return HTTPException(status, detail)  # type: ignore[no-any-return]


def streaming_response(lines: object, content_type: str, headers: Mapping[str, str] | None = None) -> Any:
    from starlette.responses import StreamingResponse

    return StreamingResponse(lines, headers={"Content-Type": content_type, **(headers or {})})


def json_response(answer: object, headers: Mapping[str, str]) -> Any:
    from starlette.responses import JSONResponse

    return JSONResponse(answer, headers=headers)


async def auth_headers(connection: Connection, request: Any, user: Any) -> dict[str, str]:
    """What Open WebUI itself would send to this connection. Background work has no request, and so no session."""
    import open_webui.utils.headers as host_headers

    if not hasattr(host_headers, "get_headers_and_cookies"):
        own = {"Authorization": f"Bearer {connection.key}"} if connection.key else {}
        if hasattr(host_headers, "get_custom_headers") and (custom := connection.config.get("headers")):
            own |= host_headers.get_custom_headers(custom, user, None, request=request)
        return own
    lacks_its_session = not request and connection.config.get("auth_type") == "session"
    config = dict(connection.config) | ({"auth_type": "none"} if lacks_its_session else {})
    headers, cookies = await host_headers.get_headers_and_cookies(
        request, connection.url, connection.key, config, user=user
    )
    jar = "; ".join(f"{name}={value}" for name, value in cookies.items())
    return {name: str(value) for name, value in headers.items()} | ({"Cookie": jar} if jar else {})


async def user_by_id(user_id: str) -> Any:
    from open_webui.models.users import Users

    return await call_host(Users.get_user_by_id, user_id)


async def is_admin(user_id: str) -> bool:
    return getattr(await user_by_id(user_id), "role", "") == "admin"


async def personal_valves(function_id: str, user_id: str) -> dict[str, Any]:
    from open_webui.models.functions import Functions

    return await call_host(Functions.get_user_valves_by_id_and_user_id, function_id, user_id) or {}


async def connections() -> list[Connection]:
    """All of them, in Open WebUI's order."""
    router = ollama_router()
    if hasattr(router, "Config"):
        urls = await call_host(router.Config.get, "ollama.base_urls")
        configs = await call_host(router.Config.get, "ollama.api_configs")
    else:
        urls, configs = _app().state.config.OLLAMA_BASE_URLS, _app().state.config.OLLAMA_API_CONFIGS
    return [_connection(router, index, url, configs or {}) for index, url in enumerate(urls or ())]


def _connection(router: ModuleType, index: int, url: str, configs: Mapping[str, Any]) -> Connection:
    return Connection(url, router.get_api_key(index, url, configs), configs.get(str(index), configs.get(url)) or {})


def listed_connections() -> set[int]:
    """The indexes of those that answered when Open WebUI last listed the models."""
    return {index for model in _app().state.OLLAMA_MODELS.values() for index in model.get("urls", ())}


async def list_models_again(request: Any, user: Any) -> None:
    await ollama_router().get_all_models(request, user=user, cache_read=False)


async def openai_connection(model: Mapping[str, Any]) -> Connection | None:
    """The one that serves this model, if it is served by one."""
    import open_webui.routers.openai as router

    index = (_app().state.OPENAI_MODELS.get(base_model_id(model)) or {}).get("urlIdx")
    if (
        index is None
        or not hasattr(router, "get_openai_connection")
        or not await call_host(router.Config.get, "openai.enable")
    ):
        return None
    return Connection(*await router.get_openai_connection(index))


def openai_models() -> list[Mapping[str, Any]]:
    """As Open WebUI last listed them. Each has the server's own entry under "openai"."""
    return list(_app().state.OPENAI_MODELS.values())


async def base_id_of(model_id: str) -> str:
    """With Redis, the list of models is read from there, synchronously."""
    model = await asyncio.to_thread(_app().state.MODELS.get, model_id)
    return base_model_id(model) if model else model_id


async def image_settings() -> Any:
    import open_webui.routers.images as router

    return await call_host(router.get_image_config) if hasattr(router, "get_image_config") else _app().state.config


def base_model_id(model: Mapping[str, Any]) -> str:
    return str((model.get("info") or {}).get("base_model_id") or model.get("id", ""))


async def connections_with(base_id: str) -> list[tuple[Connection, str]]:
    """The servers that have this model, each with the name that it has there."""
    known = _app().state.OLLAMA_MODELS
    indexes = (known.get(base_id) or known.get(f"{base_id}:latest") or {}).get("urls", ())
    every = await connections()
    return [(every[i], base_id.removeprefix(every[i].prefix)) for i in indexes]


async def saved_parameters(model_id: str) -> dict[str, Any]:
    from open_webui.models.models import Models

    row = await call_host(Models.get_model_by_id, model_id)
    return dict(row.params.model_dump()) if row else {}


def as_ollama_payload(body: Mapping[str, Any]) -> dict[str, Any]:
    from open_webui.utils.payload import convert_payload_openai_to_ollama

    return dict(convert_payload_openai_to_ollama({key: value for key, value in body.items() if key != "metadata"}))


async def emitter_for(metadata: Mapping[str, Any]) -> Emitter:
    from open_webui.socket.main import get_event_emitter

    return await call_host(get_event_emitter, metadata)  # type: ignore[no-any-return]


async def has_a_saved_error(chat_id: str, message_id: str) -> bool:
    from open_webui.models.chats import Chats

    return bool((await call_host(Chats.get_message_by_id_and_message_id, chat_id, message_id) or {}).get("error"))


async def save_error(chat_id: str, message_id: str, error: dict[str, str] | None) -> None:
    from open_webui.models.chats import Chats

    if not chat_id.startswith(("temporary:", "local:", "channel:")):
        upsert = Chats.upsert_message_to_chat_by_id_and_message_id
        await call_host(upsert, chat_id, message_id, {"error": error})


async def _row_and_code(marker: str) -> tuple[Any, Any] | None:
    from open_webui.models.functions import Functions
    from open_webui.utils.plugin import get_function_module_from_cache

    for row in await call_host(Functions.get_functions_by_type, "filter", True):
        if marker in row.content:
            instance, *_ = await call_host(get_function_module_from_cache, SimpleNamespace(app=_app()), row.id)
            if hasattr(instance, marker):
                return row, instance
    return None


async def filters_with(marker: str) -> list[str]:
    """The ids of the active filters whose code has this word."""
    from open_webui.models.functions import Functions

    return [row.id for row in await call_host(Functions.get_functions_by_type, "filter", True) if marker in row.content]


async def filter_with(marker: str) -> tuple[str, Any] | None:
    """The id and the saved code of the active filter that has the attribute `marker`."""
    return (found[0].id, found[1]) if (found := await _row_and_code(marker)) else None


async def saved_valves(function_id: str) -> dict[str, Any]:
    from open_webui.models.functions import Functions

    return await call_host(Functions.get_function_valves_by_id, function_id) or {}


async def active_filter(marker: str) -> tuple[Any, dict[str, Any], list[str] | None] | None:
    """That filter's saved code, its saved valves, and the base models that it is attached to (None for all)."""
    if not (found := await _row_and_code(marker)):
        return None
    row, instance = found
    return (
        instance,
        await saved_valves(row.id),
        None if row.is_global else await asyncio.to_thread(_attached_to, row.id),
    )


async def active_filters_changed_at() -> dict[str, int]:
    """By id. Open WebUI has no query of its own that leaves the code out."""
    import open_webui.models.functions as table
    from sqlalchemy import select

    query = select(table.Function.id, table.Function.updated_at).filter_by(type="filter", is_active=True)

    def ask() -> Any:
        with table.get_db() as database:
            return database.execute(query).all()

    async def ask_asynchronously() -> Any:
        async with table.get_async_db_context() as database:
            return (await database.execute(query)).all()

    return dict(await call_host(ask_asynchronously if hasattr(table, "get_async_db_context") else ask))


def add_admin_route(path: str, answer: Callable[[dict[str, Any], Any, Any], Awaitable[Any]]) -> None:
    """`answer` gets the JSON body, the request and the admin."""
    from fastapi import Depends, Request
    from open_webui.utils.auth import get_admin_user

    admin = Depends(get_admin_user)

    async def endpoint(body: Any, request: Any, user: Any = admin) -> Any:
        return await answer(body, request, user)

    # Open WebUI runs a function with its annotations as text, and FastAPI goes by them.
    endpoint.__annotations__ = {"body": dict, "request": Request}
    _app().add_api_route(path, endpoint, methods=["POST"], include_in_schema=False)
    # The last of its own routes takes every path.
    _app().router.routes.insert(0, _app().router.routes.pop())


def _attached_to(function_id: str) -> list[str]:
    """With Redis, the list of models is read from there, synchronously."""
    models = [model for _, model in _app().state.MODELS.items()]
    return [
        base_model_id(m)
        for m in models
        if function_id in ((m.get("info") or {}).get("meta") or {}).get("filterIds", ())
    ]
