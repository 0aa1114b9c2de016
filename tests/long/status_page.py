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

# Trains until its stdin closes, and expects no error.
TRAINING = """
    import select, sys
    import jax, jax.numpy as jnp

    @jax.jit
    def train_step(x):
        return jnp.tanh(x @ (x.T @ x))

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("i",)), jax.P("i"))
    x = jnp.ones((2048, 512), device=rows)
    while not select.select([sys.stdin], [], [], 0)[0]:
        x = train_step(train_step(x)).block_until_ready()
    print("finished")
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
    expect(health).to_have_text("the controller does not answer")
    assert not errors
    assert all(url.startswith(origin) for url in urls)


def test_the_page_follows_a_drain_and_a_recovery(page):
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    workers, spares = page.locator("#workers tr"), page.locator("#spares")
    timeline, client = page.locator("#timeline"), page.locator("#clients td")
    with (
        harness.byway_up(2, 1, ["--spares=1"]) as up,
        harness.background(up.command(harness.code(TRAINING))) as script,
    ):
        page.set_viewport_size({"width": 1280, "height": 900})
        page.goto(up.target.replace("grpc", "http"))
        expect(timeline).to_have_text("Nothing has happened")
        expect(spares).to_contain_text("any worker")
        expect(workers.first).to_contain_text("jit_train_step")

        (spare,) = (spare["pid"] for spare in up.status()["spares"])
        with harness.background([harness.BYWAY, "drain", "1", up.target]) as drain:
            assert drain.stdout.readline().endswith(f"(pid {spare})\n")
        expect(workers.nth(1)).to_contain_text(str(spare))
        expect(timeline).to_contain_text("for a drain")
        expect(page.locator("#failures")).to_have_text("None")

        expect(spares).not_to_contain_text(str(spare))
        expect(spares).to_contain_text("any worker")
        os.kill(up.status()["workers"][0]["pid"], signal.SIGKILL)
        expect(timeline).to_contain_text("client 1 has recovered from the loss of worker 0")
        kinds = ["recovery", "replacement", "loss", "drain", "drain", "notice"]
        expect(timeline.locator(".state")).to_have_text(kinds)
        expect(client.nth(8)).to_have_text("1")
        if path := os.environ.get("SCREENSHOT"):
            expect(spares).to_contain_text("any worker")
            expect(workers.first).to_contain_text("jit_train_step")
            page.screenshot(path=path)

        for pid in (up.process.pid, up.status()["workers"][0]["pid"]):
            os.kill(pid, signal.SIGTERM)
        expect(workers.first.locator(".state")).to_have_text("draining")
        expect(workers.first).to_contain_text("the whole job has notice")
        assert script.communicate()[0] == "finished\n"
    assert not errors


def test_a_worker_that_waits_names_the_stalled_one(page):
    with harness.byway_up(2, 1) as up:
        status = up.status()
        status["workers"][0]["waiting_for"], status["workers"][1]["stalled"] = [1], "it hangs"
        page.route("**/status.json", lambda route: route.fulfill(json=status))
        page.goto(up.target.replace("grpc", "http"))
        expect(page.locator("#workers .state")).to_have_text(["waiting", "stalled"])
        expect(page.locator("#workers tr").first).to_contain_text("waiting for worker 1")


def test_names_stay_text(page):
    with harness.byway_up(1, 1) as up:
        status = up.status()
        named = dict.fromkeys(["host", "running", "stalled", "straggling", "notice"], MARKUP)
        status["workers"][0].update(named)
        status["errors"] = [{"time": 0, "count": 1, "message": MARKUP}]
        status["timeline"] = [{"time": 0, "kind": "loss", "message": MARKUP}]
        status["spares"] = [{"slot": None, "host": MARKUP, "pid": 1, "devices": 1, "seconds": 0}]
        page.route("**/status.json", lambda route: route.fulfill(json=status))
        page.goto(up.target.replace("grpc", "http"))
        for table in ("#failures", "#timeline", "#spares"):
            expect(page.locator(table)).to_contain_text(MARKUP)
        expect(page.locator("#workers .state")).to_have_text("stalled")
        assert page.locator("#workers").inner_text().count(MARKUP) == len(named)
        assert page.locator("img").count() == 0
