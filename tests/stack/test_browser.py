"""The admin's and the user's pages, in a real browser."""

import json
import re

import pytest
from playwright.sync_api import expect

from gpu_scaler.cli.webui import FUNCTION_FILE
from rig.browser import chromium, needs_chromium, picture
from rig.card import GIB, MIB
from rig.ollama import SMOL
from rig.process import wait_for
from rig.scripted import MODEL, Fault, counted

pytestmark = needs_chromium


@pytest.fixture
def browser(webui):
    webui.admin.uninstall()
    params = {"num_ctx": 8192, "temperature": 0, "max_tokens": 60}
    settings = {
        "showChangelog": False,
        "params": params,
        "autoTags": False,
        "autoFollowUps": False,
        "title": {"auto": False},
    }
    webui.call("/api/v1/users/user/settings/update", {"ui": settings})
    with chromium() as program:
        page = program.new_page(base_url=webui.url, viewport={"width": 1000, "height": 640})
        page.add_init_script(f"localStorage.token = {json.dumps(webui.token)}")
        expect.set_options(timeout=60_000)
        yield page
        picture(page, "last")


def send(browser, text):
    browser.locator("#chat-input").fill(text)
    browser.keyboard.press("Enter")


def saved_errors(webui, browser):
    chat = webui.call(f"/api/v1/chats/{browser.url.rpartition('/')[2]}")["chat"]
    return [message["error"] for message in chat["history"]["messages"].values() if message.get("error")]


def save_in_the_editor(browser, source):
    browser.context.grant_permissions(["clipboard-read", "clipboard-write"])
    browser.locator(".cm-content").click()
    browser.keyboard.press("Control+a")
    browser.evaluate("text => navigator.clipboard.writeText(text)", source)
    browser.keyboard.press("Control+v")
    browser.get_by_role("button", name=re.compile("^Save")).click()


def test_pasting_into_the_editor_installs_and_updates(browser, webui, scripted, page):
    source = FUNCTION_FILE.read_text()
    browser.goto("/admin/functions/create")
    save_in_the_editor(browser, re.sub("(?m)^version: .*", "version: 0.0.1", source))
    with browser.expect_response("**/utils/code/format") as formatting:
        browser.get_by_role("button", name="Confirm").click()
    expect(browser.get_by_text("v0.0.1")).to_be_visible()
    assert formatting.value.ok

    browser.goto("/admin/functions/edit?id=gpu_scaler")
    save_in_the_editor(browser, source)
    wait_for(lambda: webui.admin.installed()["content"] == source)
    browser.goto("/admin/functions")
    expect(browser.get_by_text("v" + re.search("(?m)^version: (.*)", source)[1])).to_be_visible()
    webui.toggle()
    webui.toggle("/global")
    scripted.faults = [Fault(tokens=7)]
    assert page.chat(MODEL).ask("count 1000 1020").text == counted(1000, 1020)


def test_from_importing_the_file_to_a_reply_through_a_squeeze(browser, webui, ollama):
    browser.goto("/admin/functions")
    browser.locator("input[type=file]").first.set_input_files(FUNCTION_FILE.with_name("gpu_scaler_import.json"))
    browser.get_by_role("button", name="Confirm").click()
    expect(browser.get_by_text("GPU Scaler start-up")).to_be_visible()
    for switch in browser.get_by_role("switch").all():
        switch.click()
    wait_for(lambda: [row["is_active"] for row in webui.call("/api/v1/functions/") if "gpu" in row["id"]] == [True] * 2)
    picture(browser, "functions")
    expect(browser.get_by_text("Switch it on, and make it Global")).to_be_visible()
    browser.goto(f"/?models={SMOL}")
    send(browser, "Hi")
    expect(browser.get_by_text("GPU Scaler is switched on, but for no model")).to_be_visible()
    expect(browser.get_by_label("Regenerate").first).to_be_visible()
    ollama.unload()
    browser.goto("/admin/functions")
    row = browser.locator("div", has=browser.get_by_label("Function Menu")).filter(has_text="Keeps Ollama").last
    row.get_by_label("Function Menu").click()
    browser.get_by_role("menu").get_by_role("switch").click()
    wait_for(lambda: webui.admin.installed()["is_global"])
    browser.keyboard.press("Escape")

    row.get_by_label("Valves").click()
    expect(browser.get_by_text("No valve needs tuning")).to_be_in_viewport()
    picture(browser, "first-valves")
    browser.get_by_role("button", name="Default").nth(5).click()
    browser.get_by_placeholder("Memory limit (%)").fill("0.92")
    picture(browser, "valves")
    browser.get_by_role("button", name="Save").click()
    wait_for(lambda: webui.admin.valves("gpu_scaler").get("scaling_start") == 92)

    ollama.card.set(total=3 * GIB, runtime=300 * MIB, scratch=32 * MIB)
    browser.goto(f"/?models={SMOL}")
    browser.locator("#chat-input").fill("Tell me a story about a fox.")
    browser.keyboard.press("Enter")
    reply = browser.locator("#response-content-container").last
    expect(reply).to_contain_text("Once upon a time")
    ollama.card.fill()
    status = browser.get_by_text("The GPU ran out of memory: running")
    expect(status).to_be_visible()
    expect(browser.get_by_label("Regenerate").first).to_be_visible()
    shown = reply.inner_text()
    assert ollama.crashes == 1 and len(shown.split()) > 35
    browser.reload()
    expect(reply).to_have_text(shown)
    expect(status).to_be_visible()
    picture(browser, "chat")

    browser.locator("#chat-input").fill("gpu-scaler status")
    browser.keyboard.press("Enter")
    expect(browser.get_by_label("Regenerate").last).to_be_visible()
    expect(browser.frame_locator("iframe").last.locator("svg").first).to_be_visible()
    # The page and the text below it open with the same headline, and the frame may grow after the chat has scrolled.
    headlines = [each.get_by_text("Slow ").first for each in (reply, browser.frame_locator("iframe").last)]
    wait_for(lambda: any(0 <= each.bounding_box()["y"] < browser.viewport_size["height"] for each in headlines))
    picture(browser, "report")

    webui.set_valves(intercept_requests=False)
    browser.goto(f"/?models={SMOL}")
    browser.locator("#chat-input").fill("gpu-scaler status")
    browser.keyboard.press("Enter")
    for _ in ("as it comes", "as it was saved"):
        expect(browser.locator("#response-content-container").get_by_text("No model was asked")).to_be_visible()
        expect(browser.locator("strong", has_text="GPU Scaler")).to_be_visible()
        expect(browser.get_by_text("layers on the GPU, context")).to_be_visible()
        picture(browser, "report-from-the-hooks")
        browser.reload()


def test_the_status_page_in_light_dark_and_narrow(browser, webui, scripted, page):
    webui.admin.install()
    scripted.add(name := "<img src=x onerror=document.title=1>", "llama-1b")
    webui.connect(scripted.url)
    assert page.chat(f"{name}:latest").ask().whole
    browser.goto(f"/?models={MODEL}")
    browser.locator("#chat-input").fill("gpu-scaler status")
    browser.keyboard.press("Enter")
    body = browser.frame_locator("iframe").last.locator("body")
    expect(body.locator(".legend").first).to_contain_text(name)
    assert body.locator("img").count() == 0
    for theme, width in (("light", 1000), ("dark", 1000), ("dark", 320)):
        # Open WebUI's own theme, which is not the system's.
        browser.emulate_media(color_scheme="light" if theme == "dark" else "dark")
        browser.evaluate("theme => localStorage.theme = theme", theme)
        browser.set_viewport_size({"width": width, "height": 1000})
        browser.reload()
        expect(body.locator("svg").first).to_be_visible()
        wait_for(lambda: body.evaluate("body => innerHeight >= body.offsetHeight && body.scrollWidth <= innerWidth"))
        assert body.locator(".axis").first.bounding_box()["height"] < 20
        body.scroll_into_view_if_needed()
        assert (_brightness_of(browser, body.locator("h2")) > 128) == (theme == "light")
        picture(browser, f"status-{theme}-{width}")


@pytest.mark.parametrize("broke_off", [False, True])
def test_continue_shows_no_error_and_a_rating_saves_none(browser, webui, scripted, broke_off):
    webui.admin.install()
    webui.set_valves(max_retries=0, flexible_context=False)
    scripted.faults = [Fault(tokens=20)] if broke_off else []
    browser.goto(f"/?models={MODEL}")
    send(browser, "count 1000 1055")
    reply = browser.locator("#response-content-container").last
    expect(reply.get_by_text("out of memory" if broke_off else "1029")).to_be_visible()
    scripted.token_seconds = 0.05
    browser.get_by_label("Continue Response").click()
    expect(reply).to_contain_text("1033")
    expect(browser.get_by_label("Stop")).to_be_visible()
    expect(browser.get_by_label("Good Response")).to_be_visible()
    expect(reply).not_to_contain_text("out of memory")
    expect(browser.get_by_text("connection failed")).to_have_count(0)
    with browser.expect_response(re.compile("/api/v1/chats/"), timeout=30_000):
        browser.get_by_label("Good Response").click()
    assert saved_errors(webui, browser) == []
    expect(reply).to_contain_text(counted(1000, 1035))


def test_orders_and_their_answers_never_reach_a_model(browser, webui, scripted):
    webui.admin.install()
    webui.call("/api/v1/users/user/settings/update", {"ui": {"showChangelog": False, "autoFollowUps": True}})
    browser.goto(f"/?models={MODEL}")
    reply = browser.locator("#response-content-container").last
    for order, answer in (("gpu-scalar release", "Did you mean gpu-scaler release?"), ("gpu-scaler resume", "again")):
        send(browser, order)
        expect(reply).to_contain_text(answer)
        expect(browser.get_by_label("Continue Response")).to_be_visible()
    browser.get_by_label("Continue Response").click()
    expect(reply).to_contain_text("That is the whole answer")
    expect(browser.get_by_label("Continue Response")).to_be_visible()
    assert scripted.chats == []
    send(browser, "count 7 9")
    expect(reply).to_have_text("7 8 9")
    wait_for(lambda: len(scripted.chats) > 1, 20, "the follow-ups")
    assert scripted.chats[0]["messages"] == [{"role": "user", "content": "count 7 9"}]
    assert "USER: count 7 9" in str(scripted.chats[1:]) and not re.search("gpu.scal", str(scripted.chats), re.I)


def _brightness_of(browser, locator):
    """On average, as it is shown."""
    script = """async data => {
        const bitmap = await createImageBitmap(new Blob([new Uint8Array(data)]));
        const canvas = new OffscreenCanvas(bitmap.width, bitmap.height).getContext('2d');
        canvas.drawImage(bitmap, 0, 0);
        const reds = canvas.getImageData(0, 0, bitmap.width, bitmap.height).data.filter((_, n) => n % 4 == 0);
        return reds.reduce((sum, red) => sum + red, 0) / reds.length;
    }"""
    return browser.evaluate(script, list(locator.screenshot()))
