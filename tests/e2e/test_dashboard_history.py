"""The dashboard in real Chromium over made-up days of March 2026, from a sidecar and from a fleet's warehouse."""

import csv
import json
import re
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import httpx
import ledgers
import pytest
from browser import PHONE, assert_fits, keep_picture
from playwright.sync_api import expect
from postgres import postgres
from process import environment, running, wait_for
from servers import COMPONENTS

import product

MARCH = "period=custom&from=2026-03-01&to=2026-03-31"
SETTINGS = """
[site]
timezone = "Europe/Paris"
[cost]
currency = "EUR"
hardware_per_hour = 1.8
[statement]
issuer = "The platform team"
"""


def payer(number):
    """60 tenants with 50 receipts each. Ten are in two departments, one of which is within the other."""
    tenant = number % 60
    parents = ["search", "engineering"] if tenant < 6 else ["engineering"] if tenant < 10 else []
    return f"team-{tenant:02}", [None, "ada", "grace", "ada", "ada"][number // 60 % 5], parents


def fill(folder, days, receipts, payers):
    (folder / "ledger").mkdir()
    with patch.object(ledgers, "MINUTES", days * 24 * 60):
        ledgers.fill(folder / "ledger/ledger.sqlite", receipts, 3, payers)


def run(binary, *arguments):
    return subprocess.run([binary, *arguments], env=environment(), check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def dashboard(binary, folder, *arguments, **variables):
    with running([binary, "dashboard", "--listen", "0", *arguments], folder / "dashboard.log", variables) as process:
        yield process.wait_for_log(r"dashboard on (http://\S+)")[1]


@dataclass
class Books:
    """A dashboard, and the flags with which a command reads the same ledgers."""

    binary: Path
    url: str
    flags: list
    voided: dict
    receipts: list

    def run(self, *arguments):
        return run(self.binary, *arguments, *self.flags)

    def get(self, route, **parameters):
        return httpx.get(f"{self.url}/api/v1/{route}", params=parameters, timeout=None)


@pytest.fixture(scope="module")
def server():
    with postgres(COMPONENTS / "postgresql/bin") as started:
        yield started


@pytest.fixture(scope="module")
def sidecar(binary, simulated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("books")
    fill(folder, 4, 3000, payer)
    with product.serve(binary, folder, {"only": simulated}, settings=SETTINGS) as started:
        receipts = started.new_receipts()
        voided = next(receipt for receipt in receipts if receipt["tenant"] == "team-42")
        started.run("correct", "--receipt", voided["id"], "--void", "--reason", "sent <twice>")
        yield started, voided, receipts


@pytest.fixture(scope="module", params=["sidecar", "warehouse"])
def books(request, binary, sidecar, tmp_path_factory):
    started, *known = sidecar
    flags = ["--config", started.config]
    if request.param == "sidecar":
        yield Books(binary, started.admin_url, flags, *known)
        return
    folder, url = tmp_path_factory.mktemp("copy"), request.getfixturevalue("server").url()
    started.run("backup", str(folder / "ledger.sqlite"))
    run(binary, "ship", "--data-dir", folder, "--warehouse", url)
    with dashboard(binary, folder, *flags, "--warehouse", url) as address:
        yield Books(binary, address, [*flags, "--warehouse", url], *known)


def figure(page, heading):
    """A tile's figure in full."""
    tile = page.locator("#figures .card", has=page.get_by_role("heading", name=heading, exact=True))
    return float(tile.locator("strong").get_attribute("title"))


def names(page):
    return page.locator("#ranking tbody th a")


def test_a_total_leads_through_departments_a_tenant_and_a_user_to_a_receipt(books, visit):
    page = visit(f"{books.url}/#{MARCH}")
    expect(page.locator("#dates")).to_have_text("1 Mar 2026, 00:00 to 1 Apr 2026, 00:00 · Europe/Paris")
    assert figure(page, "Cost") == json.loads(books.run("report", "--format", "json"))["totals"]["cost"]
    keep_picture(page, f"month-{len(books.flags)}")
    for name, requests, rows in [("engineering", 500, 5), ("search", 300, 6), ("team-03", 50, 3), ("ada", 30, None)]:
        page.locator("#ranking").get_by_role("link", name=name, exact=True).click()
        expect(page.locator("#title bdi")).to_have_text(name)
        assert figure(page, "Requests") == requests
        if rows:
            expect(names(page)).to_have_count(rows)
        keep_picture(page, name)

    sent_on = visit(page.url)
    expect(sent_on.locator("#crumbs a")).to_have_text(["All usage", "engineering", "search", "team-03"])
    own = [one for one in books.receipts if (one["tenant"], one["user"]) == ("team-03", "ada")]
    assert figure(sent_on, "Cost") == pytest.approx(sum(one["cost"] for one in own))
    sent_on.locator("#receipts").get_by_role("link", name="Next").click()
    expect(sent_on.locator("#receipts tbody tr")).to_have_count(5)
    sent_on.locator("#receipts tbody a").last.click()
    expect(sent_on.locator("#title")).to_contain_text(own[0]["id"])
    sent_on.go_back()
    expect(sent_on.locator("#receipts tbody tr")).to_have_count(5)
    sent_on.locator("#crumbs").get_by_role("link", name="team-03").click()
    sent_on.locator("#ranking").get_by_role("link", name="(no user)").click()
    expect(sent_on.locator("#receipts tbody tr")).to_have_count(10)


def test_a_link_that_shows_while_the_totals_load_leads_to_the_same_place_afterwards(books, visit):
    page, held = visit(f"{books.url}/#{MARCH}"), []
    expect(names(page).first).to_be_visible()
    page.route(re.compile("/api/v1/usage.*user=ada"), lambda route: held.append(route))
    page.goto(f"{books.url}/#{MARCH}&tenant=team-03&user=ada")
    expect(page.locator("#title bdi")).to_have_text("ada")
    expect(page.locator("#receipts tbody tr")).to_have_count(25)
    links = page.locator("a:visible").element_handles()
    places = [link.get_attribute("href") for link in links]
    while not held:
        page.wait_for_timeout(20)
    held[0].continue_()
    expect(page.locator("#crumbs a")).to_have_text(["All usage", "engineering", "search", "team-03"])
    assert [link.get_attribute("href") for link in links] == places


def test_sixty_tenants_all_have_figures_and_can_be_sorted_and_searched(books, visit):
    page = visit(f"{books.url}/#{MARCH}")
    page.locator("#levels").get_by_role("link", name="tenants").click()
    page.locator("#ranking").get_by_role("link", name="Name").click()
    for first in (0, 25, 50):
        tenants = range(first, min(first + 25, 60))
        expect(names(page)).to_have_text([f"team-{number:02}" for number in tenants])
        expect(page.locator("#ranking [data-label=Requests]")).to_have_text(["50"] * len(tenants))
        if first < 50:
            page.locator("#ranking").get_by_role("link", name="Next").click()
    page.get_by_label("Search these names").fill(" M-3")
    expect(names(page)).to_have_text([f"team-3{number}" for number in range(10)])
    page.locator("#ranking").get_by_role("link", name="Tokens out").click()
    rows = [row for row in json.loads(books.run("report", "--format", "json"))["rows"] if "m-3" in row["tenant"]]
    expect(names(page)).to_have_text([row["tenant"] for row in sorted(rows, key=lambda row: -row["output_tokens"])])


def test_the_bars_add_up_and_one_opens_its_own_day(books, visit):
    summary = books.get("usage", since="2026-03", until="2026-04").json()["summary"]
    points = summary["series"]["points"]
    assert sum(point["cost"] + point["overhead_cost"] for point in points) == pytest.approx(
        summary["totals"]["metered_cost"]
    )
    page = visit(f"{books.url}/#{MARCH}")
    expect(page.locator("#bars rect.own")).to_have_count(31)
    page.locator("#bars rect.own").nth(1).click(force=True)
    expect(page.locator("#dates")).to_have_text("2 Mar 2026, 00:00 to 3 Mar 2026, 00:00 · Europe/Paris")
    expect(page.get_by_label("Since")).to_have_value("2026-03-02T00:00")
    expect(page.locator("#bars rect.own")).to_have_count(24)
    day = [one for one in books.receipts if "2026-03-01T23" <= one["ended_at"] < "2026-03-02T23"]
    assert figure(page, "Requests") == points[1]["requests"] == len(day)
    keep_picture(page, "day")


def test_the_oldest_receipt_is_found_by_each_of_its_ids(books, visit):
    oldest = books.receipts[0]
    for text in (oldest["id"], f" {oldest['response_id']} ", oldest["trace_id"].upper()):
        page = visit(books.url)
        page.get_by_label("Find a receipt").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("#title")).to_contain_text(oldest["id"])
    page.locator("#crumbs").get_by_role("link", name=oldest["tenant"]).click()
    expect(page.locator("#dates")).to_contain_text("1 Mar 2026, 00:00 to 2 Mar 2026")


@pytest.mark.parametrize(("sort", "field"), [("time", "ended_at"), ("output", "output_tokens"), ("cost", "cost")])
def test_pages_of_receipts_miss_none_in_either_direction(books, sort, field):
    wanted = [one for one in books.receipts if "search" in one["parents"] and one["ended_at"] >= "2026-03-01T10:07"]
    ids = [one["id"] for one in sorted(wanted, key=lambda one: (one[field], one["id"]))]
    for order, expected in [("asc", ids), ("desc", ids[::-1])]:
        query = {"department": "search", "since": "2026-03-01T10:07Z", "sort": sort, "order": order, "limit": 100}
        pages = [books.get("search", **query).json()]
        while pages[-1]["next"]:
            pages.append(books.get("search", **query, after=pages[-1]["next"]).json())
        assert [row["receipt"]["id"] for page in pages for row in page["receipts"]] == expected
        assert [books.get("search", **query, before=page["previous"]).json() for page in pages[1:]] == pages[:-1]


def test_a_correction_shows_in_the_totals_the_list_and_on_its_receipt(books, visit):
    page = visit(f"{books.url}/#{MARCH}&tenant=team-42")
    expect(page.locator("#caveats")).to_contain_text(re.compile(r"include corrections of -€[\d.]+ in cost"))
    costs = [one["cost"] for one in books.receipts if one["tenant"] == "team-42"]
    assert figure(page, "Cost") == pytest.approx(sum(costs) - books.voided["cost"])
    page.get_by_role("link", name="corrections").click()
    expect(page.locator("#receipts tbody tr")).to_have_text([re.compile(r"void.*€[\d.]+ €0\.00$")])
    keep_picture(page, "corrected-tenant")
    page.locator("#receipts tbody a").click()
    expect(page.locator(".correction")).to_contain_text(re.compile("Voided on .*sent <twice>"))
    expect(page.locator("#receipt .figures")).to_contain_text(f"0 EUR{books.voided['cost']} as issued")
    keep_picture(page, "corrected-receipt")


def test_downloads_are_what_the_commands_print(books, visit):
    page = visit(f"{books.url}/#{MARCH}&tenant=team-07")
    page.get_by_role("button", name="Statement").click()
    keep_picture(page, "statement")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.suggested_filename == "statement-2026-03-team-07.html"
    expected = books.run("statement", "--month", "2026-03", "--tenant", "team-07", "--format", "html")
    assert download.value.path().read_text() == expected
    assert "The platform team" in expected

    page.get_by_role("button", name="Statement").click()
    page.get_by_label("Month").select_option("2026-04")
    page.get_by_role("button", name="Download").click()
    expect(page.get_by_role("alert")).to_contain_text("April 2026 has nothing from the tenant")
    page.get_by_role("button", name="Cancel").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert ({row["tenant"] for row in rows}, sum(int(row["requests"]) for row in rows)) == ({"team-07"}, 50)

    by = ["--by", "root,tenant", "--format", "csv"]
    statement = books.get("statement", month="2026-03", by="root,tenant", format="csv").text
    assert statement == books.run("statement", "--month", "2026-03", *by)
    assert books.get("report.csv", by="root,tenant", until="2026-04").text == books.run(
        "report", *by, "--until=2026-04"
    )
    report = books.get("report", by="day,user", until="2026-04").json()
    assert report == json.loads(books.run("report", "--by", "day,user", "--format", "json", "--until=2026-04"))


def test_a_mistaken_query_is_refused_with_its_cause(books):
    for route, parameters, cause in [
        ("usage", {"tennant": "a"}, "unknown field `tennant`"),
        ("usage", {"sort": "colour"}, "unknown variant `colour`"),
        ("usage", {"limit": 100_000}, "1 to 500 rows"),
        ("usage", {"instance": "none"}, "no ledger here"),
        ("search", {"after": "2"}, "a page starts at"),
        ("search", {"outcome": "lost"}, "one of completed"),
        ("statement", {"month": "soon"}, "write a month"),
        ("statement", {"by": "day"}, "whole month"),
    ]:
        answer = books.get(route, **parameters)
        assert (answer.status_code, cause in answer.text) == (400, True), answer.text
    extremes = books.get("usage", since="0001-01-01", until="9999-01-01").json()["summary"]
    assert extremes["totals"]["requests"] == 3000
    for value in (-(2**63), 2**63 - 1):
        assert books.get("search", after=f"{value}_{books.voided['id']}").status_code == 200


def test_a_fleet_shows_each_instance_and_says_when_one_or_the_warehouse_is_silent(binary, simulated, visit, tmp_path):
    with ExitStack() as stack:
        server, nodes = stack.enter_context(postgres(COMPONENTS / "postgresql/bin")), {}
        for name, requests in [("paris-1", 1), ("a-node-with-a-very-long-name-in-another-region-2", 3)]:
            (tmp_path / name).mkdir()
            settings = f'{SETTINGS}[warehouse]\nurl = "{server.url()}"'
            config = tmp_path / name / "submeter.toml"
            config.write_text(f'instance = "{name}"\ndata_dir = "ledger"\n{product.SETTINGS}{settings}')
            command = [binary, "serve", "--config", config, "--upstream", simulated, "--listen", "0", "--admin", "0"]
            nodes[name] = stack.enter_context(running(command, config.with_name("log")))
            url = nodes[name].wait_for_log(r"listening on (http://\S+) for")[1]
            call = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}
            for _ in range(requests):
                httpx.post(f"{url}/v1/chat/completions", json=call, timeout=None).raise_for_status()
        wait_for("a schema", lambda: server.sql("SELECT to_regclass('submeter.receipts')"))
        wait_for("the receipts", lambda: server.sql("SELECT count(*) FROM submeter.receipts") == "4")
        url = stack.enter_context(dashboard(binary, tmp_path, "--warehouse", server.url(), SUBMETER_ADMIN_TOKEN="pw"))
        assert httpx.get(f"{url}/api/v1/usage", timeout=None).status_code == 401
        login = {"http_credentials": {"username": "me", "password": "pw"}}
        page = visit(f"{url}/#instances_sort=requests", **login)

        expect(page.locator("#instances [data-label=Requests]")).to_have_text(["3", "1"])
        for column, pattern in [("Utilisation", r"\d%"), ("Cost per M", r"€\d"), ("Last reported", "now|s ago")]:
            expect(page.locator(f"#instances [data-label='{column}']")).to_have_text([re.compile(pattern)] * 2)
        expect(page.locator("#health")).to_have_text("all reporting")
        expect(page.locator("#power")).to_be_hidden()
        expect(page.locator("#receipts tbody tr")).to_have_count(4)

        nodes["paris-1"].stop()
        server.sql(
            "UPDATE submeter_private.ledgers SET reported_at = now() - interval '5 min' WHERE instance ~ 'paris'"
        )
        expect(page.locator("#notices")).to_contain_text("Not reporting: paris-1.")
        keep_picture(page, "fleet")
        phone = visit(url, viewport=PHONE, **login)
        expect(phone.locator("#instances")).to_contain_text("silent")
        assert_fits(phone)
        keep_picture(phone, "phone-fleet")
        page.locator("#instances").get_by_role("link", name="paris-1").click()
        expect(page.locator("#receipts tbody tr")).to_have_count(1)

        server.crash()
        expect(page.locator("#notices")).to_contain_text("The ledgers cannot be read: cannot connect")
        assert httpx.get(f"{url}/readyz", timeout=None).status_code == 503
        server.start()
        expect(page.locator("#notices")).not_to_contain_text("cannot")

        folders = [tmp_path / name / "ledger" for name in nodes]
        files = visit(stack.enter_context(dashboard(binary, tmp_path / "paris-1", "--data-dir", *folders)))
        expect(files.locator("#instances tbody tr")).to_have_count(2)
        expect(files.locator("#receipts tbody tr")).to_have_count(4)


def test_a_released_ledger_is_shown_as_it_is(binary, visit, tmp_path):
    with patch.object(ledgers, "MINUTES", 60):
        ledgers.fill(tmp_path / "ledger.sqlite", 30, 2)
    with dashboard(binary, tmp_path, "--data-dir", tmp_path) as url:
        page = visit(f"{url}/#period=all")
        assert figure(page, "Requests") == 30
        page.locator("#receipts tbody a").first.click()
        expect(page.locator("#receipt")).to_contain_text("its parts were not stored")
        assert httpx.get(f"{url}/api/v1/search?corrected=true&user=", timeout=None).json()["receipts"] == []


def test_no_query_over_twenty_thousand_tenants_adds_forty_megabytes(binary, simulated, tmp_path):
    fill(tmp_path, 1, 40_000, lambda number: (f"t{number % 20_000}", None, []))
    with product.serve(binary, tmp_path, {"only": simulated}) as started:
        with closing(sqlite3.connect(tmp_path / "ledger/ledger.sqlite")) as ledger:
            wait_for("the summaries", lambda: ledger.execute("SELECT * FROM id_hashes WHERE last > 40000").fetchall())

        def kilobytes(field):
            return int(
                re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{started.process.popen.pid}/status").read_text())[1]
            )

        def get(query):
            return httpx.get(f"{started.admin_url}/api/v1/{query}", timeout=None)

        before = kilobytes("VmRSS")
        # Open pages ask other things meanwhile, which must not spread the reports' memory over more threads.
        with ThreadPoolExecutor(6) as pages:
            answers = list(pages.map(get, ["status", "receipts", "search", "overview"] * 12))
        assert {answer.status_code for answer in answers} == {200}
        assert answers[-1].json()["by"]["tenant"]["rows_left_out"] == 19_950
        assert get("usage?sort=name&offset=19999").json()["ranking"]["rows"][0]["name"] == "t0"
        rows = list(csv.DictReader(get("report.csv?by=hour,tenant,model").text.splitlines()))
        assert (len(rows), {row["requests"] for row in rows}) == (40_000, {"1"})
        assert "run `submeter statement`" in get("statement?month=2026-03").text
        draft = get("statement?month=2026-03&tenant=t7&format=json").json()
        closed = json.loads(started.run("statement", "--month", "2026-03", "--close", "--format", "json"))
        final = get("statement?month=2026-03&tenant=t7&format=json").json()
        assert (draft["reference"], final["reference"], draft["lines"]) == (None, "1-t7", final["lines"])
        own = next(line for line in closed["tenants"] if line["name"] == "t7")
        assert final["total"]["exact_amount"] == own["fully_loaded_cost"] > own["direct_cost"]
        assert kilobytes("VmHWM") - before < 40_000
