"""The status page, in the Chromium that is on PATH."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.clients
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "Install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a server's page. No name may run a script there, and nothing else may be fetched."""
    page, surprises, fetched, allowed = browser.new_page(), [], set(), set()
    for event in "dialog", "pageerror":
        page.on(event, lambda surprise: surprises.append(surprise))
    page.on("request", lambda request: fetched.add(request.url))

    def visit(server, key=None):
        allowed.update({f"{server.url}/status", f"{server.url}/status.json"})
        page.goto(f"{server.url}/status")
        if key:
            enter(page, key)
        return page

    yield visit
    assert (surprises, fetched) == ([], allowed)
    page.close()


def enter(page, key):
    page.get_by_label("Operator's key").fill(key)
    page.get_by_role("button", name="Show").click()


def test_it_shows_nothing_until_it_has_the_operators_key(fleet, visit):
    page = visit(fleet.target)
    with page.expect_response(lambda response: response.status == 403):
        enter(page, "alices-secret")
    expect(page.get_by_role("status")).to_contain_text("needs its --operator-key")
    expect(page.locator("main")).to_be_empty()
    enter(page, " boss-secret ")
    expect(page.locator("main")).to_contain_text("× lately")
    expect(page.locator("main")).to_contain_text("% from drafter")
    expect(page.locator("form")).to_be_hidden()
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie") == "0"


def test_names_that_hold_markup_are_shown_as_text(fleet, visit):
    page = visit(fleet.target, "boss-secret")
    expect(page.locator("h1")).to_have_text(fleet.target.model)
    expect(page.locator("td").first).to_have_text(fleet.address)
    expect(page.locator("h1 *, td *")).to_have_count(0)
    page = visit(fleet.drafter, "boss-secret")
    expect(page.locator("td").first).to_have_text(fleet.key_name)
    expect(page.locator("img")).to_have_count(0)


def test_it_follows_the_server_with_no_reload_and_says_when_it_cannot(fleet, visit):
    page = visit(fleet.target, "boss-secret")
    state = page.locator("td").nth(1)
    expect(state).to_have_text("up")
    fleet.change(fleet.target, "/policy", policy="auto")
    fleet.change(fleet.drafter, "/lending", enabled=False)
    expect(state).to_have_text("draining")
    fleet.generate()
    expect(page.locator("main")).to_contain_text("because it has no drafter that is up")
    fleet.change(fleet.drafter, "/lending", enabled=True)
    fleet.change(fleet.target, "/policy", policy="ordinary")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_have_text("The server does not answer.")
    page.context.set_offline(False)
    expect(state).to_have_text("up")
    expect(page.get_by_role("status")).to_be_empty()
