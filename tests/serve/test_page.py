"""The live page in a browser, its buttons and their commands."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from playwright.sync_api import expect

from rig.browser import chromium, needs_chromium, picture
from rig.card import GIB, MIB
from rig.process import wait_for
from rig.programs import ComfyUI
from rig.scripted import MODEL, ThreadedServer
from rig.serve import STEAM, Serve, playing

pytestmark = needs_chromium
PRESS = "/gpu-scaler/v1/press"
MARKUP = "<img src=x onerror=document.title=1>\"'"


@pytest.fixture
def kind_of_serve():
    return Serve


@pytest.fixture(scope="module")
def browser():
    # A name that a web site has made resolve to loopback.
    with chromium("--host-resolver-rules=MAP rebound.example 127.0.0.1", "--no-proxy-server") as program:
        yield program


@pytest.fixture
def tab(browser):
    expect.set_options(timeout=15_000)
    page, errors = browser.new_page(viewport={"width": 1000, "height": 800}), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.context.close()
    assert not errors


@pytest.fixture
def pool(scripted):
    scripted.slots, scripted.token_seconds = asyncio.Semaphore(1), 0.01
    with ThreadPoolExecutor(8) as threads:
        yield threads


def ask(serve, client="curl/8", last=3, model=MODEL):
    body = {"model": model, "messages": [{"role": "user", "content": f"count 1 {last}"}]}
    return serve.http.post("/api/chat", json=body, headers={"User-Agent": client}).raise_for_status()


def press(tab, name):
    tab.get_by_role("button", name=name).click()


def test_it_follows_a_batch_an_image_and_a_game(tab, scripted, pool, tmp_path):
    with (
        ComfyUI(scripted.card, GIB) as generator,
        Serve(tmp_path / "home", scripted.url, scripted.card, tenants=f"comfyui = {generator.url}") as serve,
    ):
        addresses = []
        tab.on("request", lambda request: addresses.append(request.url))
        tab.goto(f"{serve.url}/gpu-scaler")
        expect(tab.locator("#cards")).to_contain_text("4.0 GiB of 4.0 GiB free")
        batch = [pool.submit(ask, serve, "Tagger/1.0", 80) for _ in range(6)]
        expect(tab.locator("#answered")).to_contain_text(f"tagger (background): 1 request to {MODEL}")
        expect(tab.locator("#waiting")).to_contain_text(re.compile(r"\d requests .* waiting for the replies before it"))
        expect(tab.locator("#cards")).to_contain_text(MODEL)
        picture(tab, "live-batch", full_page=True)
        assert all(each.result() for each in batch)
        expect(tab.locator("#answered")).to_contain_text("Nobody")

        generator.job_seconds = 2
        drawing = pool.submit(generator.order_in_its_own_page)
        expect(tab.locator("#cards .legend")).to_contain_text("the image generator")
        drawing.result()
        wait_for(lambda: generator.drawn)
        with playing(serve.folder / STEAM / "Fox Hunt/foxhunt", scripted.card) as game:
            expect(tab.locator("#games")).to_contain_text("Fox Hunt is running")
            wait_for(lambda: not scripted.runners and not generator.memory.held)
            assert game.hold(3 * GIB)
            expect(tab.locator("#cards .legend")).to_contain_text("Fox Hunt 3.0 GiB")
        expect(tab.locator("#cards")).not_to_contain_text("Fox Hunt")
        assert all(address.startswith(serve.url) for address in addresses)


def test_each_button_takes_effect_and_holds_across_a_restart(tab, serve, scripted):
    ask(serve, "tagger")
    tab.goto(f"{serve.url}/gpu-scaler/")
    press(tab, "Unload")
    expect(tab.get_by_role("status")).to_have_text(f"{MODEL} was unloaded.")
    assert not scripted.runners
    ask(serve, "tagger")
    press(tab, f"Pin: {MODEL}")
    press(tab, "Background: tagger")
    with playing(serve.folder / STEAM / "Paint Box/paint", scripted.card):
        wait_for(lambda: serve.promises)
        press(tab, "This is no game")
        wait_for(lambda: not serve.promises)
        press(tab, "Release for 2 hours")
        expect(tab.locator("#release")).to_contain_text("set aside for an admin until")
        serve.stop()
        expect(tab.get_by_role("alert")).to_contain_text("has lost gpu-scaler serve")
        serve.start()
        expect(tab.get_by_role("alert")).to_have_text("")
        assert not scripted.runners and serve.promises == ["GPU memory is set aside for an admin"]
        expect(tab.locator("#games")).to_contain_text("Paint Box is no game")
        expect(tab.get_by_role("button", name="Background: tagger")).to_have_attribute("aria-pressed", "true")
        press(tab, "Resume")
        wait_for(lambda: not serve.promises)
        ask(serve)
        assert serve.report()["servers"][0]["models"][0]["pinned"]
        press(tab, "Unpin")
        expect(tab.locator("#models")).not_to_contain_text("pinned")
        press(tab, "It is a game")
        expect(tab.locator("#games")).to_contain_text("Paint Box is running")


def test_a_priority_moves_requests_that_already_wait(tab, serve, scripted, pool):
    tab.goto(f"{serve.url}/gpu-scaler")
    batch = [pool.submit(ask, serve, "voice", 80) for _ in range(6)]
    expect(tab.locator("#waiting")).to_contain_text("voice (background)")
    press(tab, "Person: voice")
    expect(tab.locator("#waiting")).to_contain_text("voice (a person)")
    assert all(each.result() for each in batch)


def test_each_button_has_a_command(serve, scripted):
    def said(*words):
        done = serve.run(*words)
        return (done.stdout or done.stderr).strip()

    assert said("pin", MODEL.removesuffix(":latest").upper()) == f"{MODEL} is pinned."
    assert wait_for(lambda: scripted.runners)
    assert "Unpin it first" in said("unload", MODEL) and "ollama pull other" in said("pin", "other")
    assert (said("unpin", MODEL), said("unload", MODEL)) == (f"{MODEL} is not pinned.", f"{MODEL} was unloaded.")
    assert "tells Open WebUI's users apart" in said("priority", "Open WebUI", "background")
    assert "No such client" in said("priority", "Tagger", "Background")
    assert "no priority; write" in said("priority", "tagger", "soon")
    assert "none of the games that are running" in said("not-a-game", "Paint Box")
    with playing(serve.folder / STEAM / "Paint Box/paint", scripted.card):
        wait_for(lambda: serve.promises)
        assert said("pin", MODEL).endswith("It is loaded with the next request, once the GPU is free.")
        assert said("not-a-game", "paint", "box") == "No room is made for Paint Box from now on."
        assert said("not-a-game", "--undo", "paint box") == "paint box is taken for a game again."


def test_a_game_whose_name_is_no_text_does_not_stop_it(serve, scripted):
    with playing(serve.folder / STEAM / "Caf\udce9/game", scripted.card):
        wait_for(lambda: "Caf?</b> is running" in serve.http.get("/gpu-scaler/now").json()["parts"]["games"])


def test_no_other_page_can_press_or_show_it(tab, serve):
    async def blank(_):
        return web.Response(text=f'<iframe src="{serve.url}/gpu-scaler"></iframe>', content_type="text/html")

    attempt = """async url => {
        const body = '{"action": "release"}', json = {'Content-Type': 'application/json'};
        for (const options of [{headers: json}, {mode: 'no-cors'}, {mode: 'no-cors', headers: json}])
            await fetch(url, {method: 'POST', body, credentials: 'omit', ...options}).catch(() => {});
    }"""
    (site := web.Application()).router.add_get("/", blank)
    with ThreadedServer(site) as other:
        tab.goto(other.url)
        tab.evaluate(attempt, serve.url + PRESS)
        assert tab.frame_locator("iframe").get_by_role("button", name="Release").count() == 0
    tab.goto(f"http://rebound.example:{serve.port}/api/version")
    tab.evaluate(attempt, PRESS)
    for origin in (other.url, "null"):
        assert serve.http.post(PRESS, json={"action": "release"}, headers={"Origin": origin}).status_code == 403
    assert not serve.promises


def test_from_elsewhere_it_asks_for_the_key_and_then_works(browser, serve):
    asked = serve.http.get("/gpu-scaler", headers={"Host": "rebound.example"})
    assert asked.status_code == 401 and asked.headers["WWW-Authenticate"].startswith("Basic")
    assert "<code>gpu-scaler serve --key</code>" in asked.text
    with browser.new_context(http_credentials={"username": "me", "password": serve.key}) as context:
        (tab := context.new_page()).goto(f"http://rebound.example:{serve.port}/gpu-scaler")
        press(tab, "Release for 30 minutes")
        expect(tab.get_by_role("button", name="Resume")).to_be_visible()


def test_names_stay_text_and_it_works_by_keyboard_on_a_phone_in_the_dark(tab, serve, scripted):
    scripted.add(MARKUP, "llama-1b")
    ask(serve, "<b>x</b>", model=f"{MARKUP}:latest")
    tab.set_viewport_size({"width": 320, "height": 640})
    tab.emulate_media(color_scheme="dark")
    tab.goto(f"{serve.url}/gpu-scaler")
    expect(tab.locator("#models")).to_contain_text(MARKUP)
    expect(tab.locator("#clients")).to_contain_text("<b>x<")
    with playing(serve.folder / STEAM / MARKUP / "game", scripted.card):
        expect(tab.locator("#games")).to_contain_text(MARKUP)
        picture(tab, "live-phone", full_page=True)
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        press(tab, "This is no game")
        expect(tab.get_by_role("status")).to_contain_text(f"No room is made for {MARKUP}")
    assert (tab.locator("img").count(), tab.title()) == (0, "GPU Scaler")
    assert tab.evaluate("getComputedStyle(document.body).color") == "rgb(255, 255, 255)"
    tab.reload()
    for key in ("Tab", "Enter"):
        tab.keyboard.press(key)
    expect(tab.get_by_role("button", name="Resume")).to_be_focused()
    tab.keyboard.press("Enter")
    wait_for(lambda: not serve.promises)


def test_an_open_tab_lets_an_idle_card_sleep_and_says_when_ollama_is_down(tab, serve, scripted):
    def readings():
        return serve.log.count("a reading")

    serve.after(
        "from gpu_scaler.sensors.local import LocalSensor as S; read = S.read\n"
        "S.read = lambda self: print('a reading', flush=True) or read(self)"
    ).restart()
    scripted.card.set(other=300 * MIB)
    tab.goto(f"{serve.url}/gpu-scaler")
    expect(tab.locator("#cards")).to_contain_text("An idle card is left to sleep")
    before = readings()
    for _ in range(6):
        tab.wait_for_event("response")
    assert readings() == before > 0

    ask(serve)
    expect(tab.locator("#cards")).to_contain_text(MODEL)
    scripted.__exit__()
    expect(tab.get_by_role("alert")).to_contain_text("Ollama does not answer")
    expect(tab.locator("#cards")).not_to_contain_text(MODEL)
    expect(tab.locator("#history")).to_contain_text("Ollama stopped answering")
    assert serve.report()["servers"][0]["snapshots"][-1]["cards"] == []


def test_its_file_is_read_again_and_a_mistake_keeps_the_last_good_settings(tab, scripted, tmp_path):
    with Serve(tmp_path / "home", scripted.url, scripted.card) as serve:
        file, alert = serve.folder / ".config/gpu-scaler/serve.toml", tab.get_by_role("alert")
        tab.goto(f"{serve.url}/gpu-scaler")
        with playing(tmp_path / "elsewhere/chess", scripted.card):
            file.write_text(f'pinned_models = "{MODEL}"\ngames = ["chess"]\nmax_retries = 0')
            expect(tab.locator("#games")).to_contain_text("chess is running")
        expect(tab.locator("#models")).to_contain_text("pinned in the settings")
        assert "the setting pinned_models in serve.toml" in serve.run("unpin", MODEL).stderr
        doctor = serve.run("doctor").stdout
        assert "Raise the setting max_retries in serve.toml" in doctor and "valve" not in doctor
        for mistake, cause in (("pinned_models = [", "cannot read"), ("max_retries = 99", "the setting max_retries")):
            file.write_text(mistake)
            expect(alert).to_contain_text(f"The last good settings stay, since {cause}")
            expect(tab.locator("#models")).to_contain_text("pinned in the settings")
        file.write_text("")
        expect(alert).to_have_text("")
        expect(tab.locator("#models")).not_to_contain_text("pinned")
