"""The status page in headless Chromium. `make test-page` runs this."""

import os
import re
import shutil
import signal

import harness
import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"

# Trains until its stdin closes, and starts afresh after a loss.
JOB = """
    import contextlib, select, sys, time
    import jax, jax.numpy as jnp

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("i",)), jax.P("i"))

    @jax.jit
    def train_step(x):
        return jnp.tanh(x @ (x.T @ x))

    while not select.select([sys.stdin], [], [], 0.1)[0]:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            x = jnp.ones((2048, 512), device=rows)
            for _ in range(20):
                x = train_step(x)
            x.block_until_ready()
"""


@pytest.fixture
def page():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install chromium, or name a browser in CHROMIUM"
    quiet = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        yield browser.new_page(viewport={"width": 1280, "height": 640})
        browser.close()


def test_the_page_follows_a_loss_and_a_return(page):
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    health, state = page.locator("#health"), page.locator("#workers .state").nth(1)
    with harness.background(
        [harness.BYWAY, "up", "--port=0", "--workers=2", "--max-restarts=0"]
    ) as process:
        up = harness.Up(process)
        origin = up.target.replace("grpc", "http")
        page.goto(origin)
        expect(health).to_have_text("2 of 2 workers up")
        expect(page.locator("#clients")).to_have_text("No clients")
        with harness.background(up.command(harness.code(JOB))):
            expect(page.locator("#clients")).to_contain_text("127.0.0.1:")
            expect(page.locator("#workers")).to_contain_text("jit_train_step")
            expect(page.locator("figure b").first).to_have_text(re.compile("^[1-9]"))

            os.kill(up.status()["workers"][1]["pid"], signal.SIGKILL)
            expect(state).to_have_text("lost")
            expect(health).to_have_text("1 of 2 workers up")
            expect(page.locator("#failures")).to_contain_text("was killed by SIGKILL")

            with harness.background([harness.BYWAY, "worker", "--join", up.target]) as worker:
                expect(state).to_have_text("up")
                expect(page.locator("#workers tr").nth(1)).to_contain_text(str(worker.pid))
                expect(page.locator("#workers tr").nth(1)).to_contain_text("jit_train_step")
                expect(page.locator("#plots polyline")).to_have_count(4)
                if path := os.environ.get("SCREENSHOT"):
                    page.wait_for_timeout(3000)
                    expect(page.locator("#workers")).to_contain_text("jit_train_step")
                    page.screenshot(path=path)
    expect(health).to_have_text("the controller does not answer")
    assert not errors
    assert all(url.startswith(origin) for url in urls)


def test_names_stay_text(page):
    with harness.byway_up(1, 1) as up:
        status = up.status()
        named = {"host": MARKUP, "running": MARKUP, "stalled": MARKUP}
        status["workers"][0].update(named)
        status["errors"] = [{"time": 0, "count": 1, "message": MARKUP}]
        page.route("**/status.json", lambda route: route.fulfill(json=status))
        page.goto(up.target.replace("grpc", "http"))
        expect(page.locator("#failures")).to_contain_text(MARKUP)
        expect(page.locator("#workers .state")).to_have_text("stalled")
        assert page.locator("#workers").inner_text().count(MARKUP) == len(named)
        assert page.locator("img").count() == 0
