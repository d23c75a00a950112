"""Sidecars ship their ledgers to a real PostgreSQL, and the commands read from it what they read from the files."""

import json
import re
import shutil
import sqlite3
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import httpx
import ledgers
import pytest
import stores
from postgres import Postgres, postgres
from process import environment, free_ports, running, wait_for
from servers import COMPONENTS, HERE

import product

DAY = 86_400
GUIDE = HERE.parents[1] / "docs/warehouse.md"
RATES = """
site = { timezone = "Asia/Kathmandu", water_litres_per_kwh = 1.8 }
cost = { currency = "EUR", electricity_per_kwh = 0.3, hardware_per_hour = 2.5, peak_per_kw_month = 12 }
latency.time_to_first_token = "500ms"
auth.mode = "header"
tenants = { engineering = {}, search = { parent = "engineering" } }
rate_card.priced = { input_per_million = 0.5, output_per_million = 2 }
"""
# PostgreSQL refuses NUL in text and in jsonb, and U+2400 is what stands for it there.
ODD_TEXT = "o'dd\0\\u0000␀0"
COMMANDS = [
    "report --format json --by instance,tenant,user,parent,model,outcome,tag:job,hour",
    "report --by root,day",
    "export --overhead",
    "export --overhead --format csv",
    "export --format focus",
    "export --format cloudevents",
    "compare --format json --rented 3",
]


@pytest.fixture(scope="module")
def server():
    with postgres(COMPONENTS / "postgresql/bin") as started:
        yield started


@dataclass
class Database:
    server: Postgres
    name: str

    @property
    def url(self):
        return self.server.url(self.name)

    def sql(self, query):
        return self.server.sql(query, self.name)

    def receipts(self):
        """Their ids in order, or none before the schema is there."""
        has_schema = self.sql("SELECT to_regclass('submeter.receipts')")
        return self.sql("SELECT id FROM submeter.receipts ORDER BY id").split() if has_schema else []

    @contextmanager
    def holding(self, lock):
        """Keeps the lock that this statement takes. Gives a wait for so many others to be held up by it."""
        with subprocess.Popen(self.server.psql(self.name), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            holder.stdin.write(f"BEGIN; {lock};\n\\echo held\n".encode())
            holder.stdin.flush()
            assert b"held\n" in holder.stdout
            waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
            yield lambda count=1: wait_for("a stall", lambda: self.sql(waiting) == str(count))

    def stalling_batches(self):
        """A batch with entries stops when it has copied them, and before it commits."""
        return self.holding("LOCK submeter_private.quarters")


@pytest.fixture
def database(server):
    name = f"books_{uuid.uuid4().hex}"
    server.sql(f"CREATE DATABASE {name}")
    return Database(server, name)


@pytest.fixture(scope="module")
def shifted_clock(tmp_path_factory):
    library = tmp_path_factory.mktemp("clock") / "shifted_clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE.parent / "system/shifted_clock.c"], check=True)
    return library


@dataclass
class Fleet:
    """Runs sidecars and commands, each with a clock that is `days` ahead."""

    binary: Path
    folder: Path
    upstream: str
    database: Database
    variables: dict[str, str]
    stack: ExitStack

    def set_clock(self, days):
        (self.folder / "clock").write_text(str(days * DAY))

    def start(self, name, *, instance=None, url=None, settings=""):
        """Starts the sidecar of that name, with the ledger that it had. An empty `url` leaves the warehouse out."""
        url = self.database.url if url is None else url
        (self.folder / name).mkdir(exist_ok=True)
        config = self.folder / name / "submeter.toml"
        config.write_text(
            f'instance = "{instance or name}"\ndata_dir = "ledger"\nenergy.source = "estimate"\n{RATES}{settings}\n'
            + (f'warehouse.url = "{url}"\n' if url else "")
            + product.UPSTREAM.format(name="only", url=self.upstream)
        )
        command = [self.binary, "serve", "--config", config, "--admin", "127.0.0.1:0"]
        process = self.stack.enter_context(running(command, config.with_name("submeter.log"), self.variables))
        address = process.wait_for_log(r"listening on (http://\S+) for")[1]
        admin_url = process.wait_for_log(r"admin on (http://\S+)")[1]
        return product.Submeter(self.binary, config, process, admin_url, {"only": address})

    def attempt(self, *arguments, **variables):
        command = [self.binary, *arguments]
        return subprocess.run(
            command, env=environment(self.variables | variables), capture_output=True, text=True, check=False
        )

    def run(self, *arguments, **variables):
        done = self.attempt(*arguments, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def refusal(self, *arguments, **variables):
        done = self.attempt(*arguments, **variables)
        assert done.returncode == 1, done.stdout + done.stderr
        return done.stderr

    def files(self, *names):
        return ["--data-dir", *(self.folder / name / "ledger" for name in names)]

    @property
    def warehouse(self):
        return ["--warehouse", self.database.url]

    def ship(self, name, *more):
        return self.run("ship", *self.files(name), *self.warehouse, *more)

    def assert_same(self, names, *commands):
        """Each command prints the same from the warehouse as from these ledgers' files, but for an audit's titles."""
        for command in commands:
            outputs = [self.run(*command.split(), *source) for source in (self.files(*names), self.warehouse)]
            expected, found = (re.sub(r"(?m)^Audit of the ledger in .*", "", output) for output in outputs)
            assert expected.strip(), command
            assert found == expected, command

    def month(self, name):
        first = json.loads(self.run("export", *self.files(name)).splitlines()[0])
        return self.database.sql(f"SELECT to_char('{first['ended_at']}'::timestamptz + '5:45', 'YYYY-MM')")


@pytest.fixture
def fleet(binary, tmp_path, simulated, database, shifted_clock, monkeypatch):
    # The library reads the file `clock` in the working folder.
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield Fleet(binary, tmp_path, simulated, database, {"LD_PRELOAD": str(shifted_clock), "PGTZ": "UTC"}, stack)


def chat(sidecar, tenant="search", model="priced", **more):
    """Returns the receipt's id."""
    body = {"model": model, "messages": [{"role": "user", "content": "one two three"}], "max_tokens": 2, **more}
    headers = {"x-submeter-tenant": tenant, "x-submeter-tags": "job=nightly"}
    response = httpx.post(f"{sidecar.url}/v1/chat/completions", json=body, headers=headers, timeout=None)
    return response.raise_for_status().headers["x-submeter-id"]


def notices(sidecar):
    status = httpx.get(f"{sidecar.admin_url}/api/v1/status", timeout=None).json()
    return " ".join(notice["text"] for notice in status["notices"])


def fill(fleet, name, monkeypatch, receipts):
    """A ledger of two days in March 2026, which takes more than one page to ship if it has 6,000 receipts."""
    monkeypatch.setattr(ledgers, "MINUTES", 2 * 24 * 60)
    (fleet.folder / name / "ledger").mkdir(parents=True)
    ledgers.fill(fleet.folder / name / "ledger/ledger.sqlite", receipts, 3)


def test_every_command_reads_from_the_warehouse_what_it_reads_from_the_files(fleet, database):
    # Both ship to a new database from the start, and stop with overhead that is not final until then.
    one, two = fleet.start("a"), fleet.start("b")
    ids = [chat(one), chat(one, "chat", stream=True), chat(two, model=ODD_TEXT, user="ann"), chat(two, user="bo")]
    wait_for("the receipts", lambda: database.receipts() == sorted(ids))
    fleet.run("correct", "--receipt", ids[0], "--void", "--reason", "sent twice", *fleet.files("a"))
    assert [one.process.stop(), two.process.stop()] == [0, 0]

    month = fleet.month("a")
    fleet.set_clock(days=400)
    moment = json.loads(fleet.run("explain", ids[1], "--format", "json", *fleet.warehouse))["receipt"]["ended_at"]
    statements = ["--format json --by instance,user,model", "--in-service", "--tenant search --format html"]
    fleet.assert_same(
        "ab",
        *COMMANDS,
        *(f"statement --month {month} {more}" for more in statements),
        f"statement --year {month[:4]} --format json",
        f"report --format json --since {moment}",
        f"export --until {moment}",
        *(f"explain {own}" for own in ids),
        "audit",
    )

    exported = [json.loads(line, parse_float=Decimal) for line in fleet.run("export", *fleet.warehouse).splitlines()]
    assert ODD_TEXT in [entry["model"] for entry in exported]
    rows = database.sql(
        "SELECT to_jsonb(entries) FROM submeter.entries WHERE account IS NULL ORDER BY instance, sequence"
    )
    for row, entry in zip(rows.splitlines(), exported, strict=True):
        viewed = json.loads(row, parse_float=Decimal)
        entry["model"] = entry["model"].replace("␀", "␀1").replace("\0", "␀0")
        # These are the same values in another notation.
        shared = (viewed.keys() & entry.keys()) - {"started_at", "ended_at", "energy_measured_fraction"}
        assert len(shared) > 28
        assert {name: viewed[name] for name in shared} == {name: entry[name] for name in shared}

    # The guide's own SQL, as the login that it makes.
    grants, query = re.search(r"(?s)(CREATE USER grafana.*?)(SELECT date_trunc.*?;)", GUIDE.read_text()).groups()
    query = query.replace("2026-03-01", "2000-01-01").replace("2026-04-01", "2100-01-01")
    by_day = [row.split("|") for row in database.sql(f"{grants} SET ROLE grafana; {query}").splitlines()]
    assert sum(Decimal(row[3]) for row in by_day) == sum(entry["cost"] for entry in exported)

    assert len(fleet.run("export", "--resume", "billing", *fleet.warehouse).splitlines()) == len(exported)
    assert fleet.run("export", "--resume", "billing", *fleet.warehouse) == ""


def test_a_month_is_closed_in_the_warehouse_or_in_a_file_and_later_changes_reach_the_next(fleet):
    sidecar = fleet.start("a")
    disputed = chat(sidecar)
    assert sidecar.process.stop() == 0
    month = fleet.month("a")
    fleet.set_clock(days=400)
    closed = fleet.run("statement", "--month", month, "--close", *fleet.files("a"))
    fleet.run("correct", "--receipt", disputed, "--void", "--reason", "disputed", *fleet.files("a"))
    (fleet.folder / "fixed.toml").write_text(RATES.replace("2.5", "4"))
    again = ["--since", month, "--until", "1d", "--config", "fixed.toml", "--reason", "the lease was dearer"]
    fleet.run("correct", *again, *fleet.files("a"))
    fleet.ship("a")
    assert fleet.run("statement", "--month", month, *fleet.warehouse) == closed
    statements = ["--month last --format json", "--month last --tenant search", f"--year {month[:4]}"]
    fleet.assert_same("a", *(f"statement {more}" for more in statements), *COMMANDS, f"explain {disputed}", "audit")

    second = json.loads(fleet.run("statement", "--close", "--format", "json", *fleet.warehouse))
    assert second["number"] == 2
    assert second["corrections"]
    fleet.ship("a")
    assert json.loads(fleet.run("statement", "--month", "last", "--format", "json", *fleet.warehouse)) == second


def test_a_receipt_is_found_on_any_replica_by_its_own_tenant_alone(fleet, database, http):
    one, two = fleet.start("a"), fleet.start("b")
    own = chat(one)
    fleet.run("correct", "--receipt", own, "--void", "--reason", "disputed", *fleet.files("a"))
    wait_for(
        "both",
        lambda: database.receipts() and database.sql("SELECT id FROM submeter.entries WHERE kind = 'correction'"),
    )

    def get(sidecar, path, tenant="search"):
        return http.get(f"{sidecar.url}/submeter/v1/receipts/{path}", headers={"x-submeter-tenant": tenant})

    receipt = get(one, own).json()
    for path in (own, receipt["response_id"], receipt["trace_id"], f"{own}/explanation"):
        assert get(two, path).json() == get(one, path).raise_for_status().json()
    assert "disputed" in http.get(f"{two.admin_url}/api/v1/receipts/{own}").text
    for path, tenant in ((own, "chat"), (uuid.uuid4(), "search"), ("a%00'b", "search")):
        assert get(two, path, tenant).status_code == 404

    with database.holding("LOCK submeter_private.entries"):
        # With the warehouse hung, nobody is told that there is no such receipt, and requests go on.
        assert get(two, own).status_code >= 500
        assert get(two, chat(two)).status_code == 200


def test_killing_either_side_in_the_middle_of_a_batch_loses_and_doubles_nothing(fleet, database):
    sidecar = fleet.start("a")
    ids = [chat(sidecar)]
    wait_for("the receipt", lambda: database.receipts() == ids)

    with database.stalling_batches() as wait_for_stall:
        ids += [chat(sidecar), chat(sidecar)]
        wait_for_stall()
        sidecar.process.kill()
    assert database.receipts() == ids[:1]
    sidecar = fleet.start("a")
    wait_for("the catching up", lambda: database.receipts() == sorted(ids))

    with database.stalling_batches() as wait_for_stall:
        ids.append(chat(sidecar))
        wait_for_stall()
        database.server.crash()
    ids.append(chat(sidecar))
    wait_for("a notice", lambda: "warehouse" in notices(sidecar))
    assert httpx.get(f"{sidecar.admin_url}/readyz", timeout=None).status_code == 200
    database.server.start()
    wait_for("the catching up", lambda: database.receipts() == sorted(ids))

    # What a sidecar that never comes back has not shipped, `ship` recovers and loads.
    with database.stalling_batches() as wait_for_stall:
        ids.append(chat(sidecar))
        wait_for_stall()
        assert "another submeter is serving" in fleet.refusal("ship", *fleet.files("a"), *fleet.warehouse)
        sidecar.process.kill()
    fleet.ship("a")
    assert database.receipts() == sorted(ids)
    assert "Shipped 0 entries" in fleet.ship("a")
    fleet.assert_same("a", COMMANDS[0], "export --overhead", "audit")


def test_a_stopping_sidecar_ships_for_its_drain_time_unless_it_is_signalled_again(fleet, database):
    sidecar = fleet.start("a", settings='limits.drain = "1h"')
    wait_for("the ledger", lambda: database.sql("SELECT to_regclass('submeter.receipts')"))
    with database.stalling_batches() as wait_for_stall:
        ids = [chat(sidecar)]
        wait_for_stall()
        sidecar.process.popen.terminate()
        # Longer than the 3 s that it would get without the drain time.
        with pytest.raises(subprocess.TimeoutExpired):
            sidecar.process.popen.wait(5)
    assert sidecar.process.popen.wait() == 0
    assert database.receipts() == ids
    assert "may lack" not in sidecar.process.log()

    sidecar = fleet.start("a", settings='limits.drain = "1h"')
    with database.stalling_batches() as wait_for_stall:
        chat(sidecar)
        wait_for_stall()
        sidecar.process.popen.terminate()
        sidecar.process.wait_for_log("draining")
        assert sidecar.process.stop() == 0
    assert "may lack the last entries" in sidecar.process.log()
    assert "did not answer" not in sidecar.process.log()


def test_either_side_can_be_restored_from_a_backup(fleet, database):
    def back_up(name):
        (fleet.folder / name / "ledger").mkdir(parents=True)
        fleet.run("backup", fleet.folder / name / "ledger/ledger.sqlite", *fleet.files("a"))

    sidecar = fleet.start("a")
    ids = [chat(sidecar)]
    back_up("early")
    assert sidecar.process.stop() == 0
    database.server.sql(f"CREATE DATABASE {database.name}_backup TEMPLATE {database.name}")
    sidecar = fleet.start("a")
    ids.append(chat(sidecar))
    assert sidecar.process.stop() == 0
    back_up("late")

    assert "earlier backup" in fleet.refusal("ship", *fleet.files("early"), *fleet.warehouse)
    assert "Shipped 0 entries" in fleet.ship("late")
    sidecar = fleet.start("late", instance="a")
    ids.append(chat(sidecar))
    wait_for("the receipt", lambda: database.receipts() == ids)

    database.server.sql(f"DROP DATABASE {database.name} (FORCE)")
    database.server.sql(f"ALTER DATABASE {database.name}_backup RENAME TO {database.name}")
    wait_for("the catching up", lambda: database.receipts() == ids)
    assert sidecar.process.stop() == 0
    fleet.assert_same(["late"], COMMANDS[0], "export --overhead", "audit")


def test_a_ship_that_is_killed_between_pages_shows_as_behind_and_goes_on_from_there(fleet, database, monkeypatch):
    fill(fleet, "empty", monkeypatch, 0)
    fill(fleet, "a", monkeypatch, 6000)
    with closing(sqlite3.connect(fleet.folder / "empty/ledger/ledger.sqlite")) as ledger, ledger:
        ledger.executescript("DELETE FROM entries; DELETE FROM readings; DELETE FROM sqlite_sequence")
    fleet.ship("empty")
    database.sql("""
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN LOCK public.gate; RETURN NULL; END';
        CREATE TABLE public.gate ();
        CREATE CONSTRAINT TRIGGER stall AFTER UPDATE ON submeter_private.ledgers INITIALLY DEFERRED
            FOR EACH ROW WHEN (OLD.last_sequence > 0) EXECUTE FUNCTION stall()
    """)
    ship = [fleet.binary, "ship", *fleet.files("a"), *fleet.warehouse]
    with database.holding("LOCK public.gate") as wait_for_stall, running(ship, fleet.folder / "ship.log"):
        wait_for_stall()
        statement = json.loads(fleet.run("statement", "--month", "2026-03", "--format", "json", *fleet.warehouse))
        assert [one["status"] for one in statement["instances"]] == ["behind"]
        assert database.sql("SELECT max(backlog) FROM submeter.instances") == str(6000 + 2880 - 8192)
    # The commit goes through with nobody to hear of it.
    wait_for("the commit", lambda: len(database.receipts()) == 6000)
    assert "Shipped 0 entries" in fleet.ship("a")

    (fleet.folder / "paris.toml").write_text('site.timezone = "Europe/Paris"')
    statement = "statement --month 2026-03 --format json --by tenant,model"
    fleet.assert_same(["empty", "a"], statement, f"{statement} --config paris.toml")
    # The file has some quarter hours in two parts, and the warehouse has others so. The fit must not depend on that.
    fleet.assert_same(["empty", "a"], "rates", "rates --format json --since 2026-03-02", "compare --by model,tag:team")
    fleet.assert_same("a", "report --format json --by day,tag:team --since 2026-03-01T00:07 --until 2026-03-02T23:52")


def test_a_long_closed_statement_reads_the_same_whatever_its_names_hold(fleet, monkeypatch):
    monkeypatch.setattr(ledgers, "MINUTES", 60)
    (fleet.folder / "a/ledger").mkdir(parents=True)
    ledgers.fill(fleet.folder / "a/ledger/ledger.sqlite", 2000, 3, lambda number: (f"]{number}]]{ODD_TEXT}", None, []))
    statement = "statement --month 2026-03 --format json"
    closed = fleet.run(*statement.split(), "--close", *fleet.files("a"))
    assert len(json.loads(closed)["tenants"]) == 2000
    fleet.ship("a")
    assert fleet.run(*statement.split(), *fleet.warehouse) == closed


def test_a_copied_ledger_is_refused_and_its_original_goes_on(fleet, database):
    original = fleet.start("a")
    ids = [chat(original)]
    wait_for("the receipt", lambda: database.receipts() == ids)
    for name in ("live", "later"):
        (fleet.folder / name / "ledger").mkdir(parents=True)
        fleet.run("backup", fleet.folder / name / "ledger/ledger.sqlite", *fleet.files("a"))
    copy = fleet.start("live")
    chat(copy)
    wait_for("the refusal", lambda: "is a copy" in notices(copy))
    copy.process.stop()
    ids.append(chat(original))
    assert original.process.stop() == 0

    # With the original gone, the checksums tell, and without an identity, the entries' ids.
    with closing(sqlite3.connect(fleet.folder / "later/ledger/ledger.sqlite")) as ledger, ledger:
        ledger.execute("DELETE FROM state WHERE key = 'identity'")
    for name in ("live", "later"):
        assert "is a copy" in fleet.refusal("ship", *fleet.files(name), *fleet.warehouse, "--instance", name)
    assert database.receipts() == ids
    fleet.assert_same("a", COMMANDS[0], "audit")


def test_a_reused_instance_name_is_refused_until_one_of_the_two_is_renamed(fleet, database):
    first = fleet.start("a")
    ids = [chat(first)]
    assert first.process.stop() == 0
    second = fleet.start("b", instance="a")
    refused = chat(second)
    wait_for("the refusal", lambda: 'another ledger with the instance name "a"' in notices(second))
    assert database.receipts() == ids
    database.sql("UPDATE submeter.instances SET instance = 'a-old' WHERE instance = 'a'")
    assert second.process.stop() == 0
    assert database.receipts() == [*ids, refused]
    assert "instance name" in fleet.refusal("ship", *fleet.files("a"), *fleet.warehouse)
    fleet.ship("a", "--instance", "a-old")


def test_retention_waits_for_the_warehouse_and_what_it_deleted_unshipped_still_counts_once(fleet, database):
    def in_file():
        return len(fleet.run("export", *fleet.files("a")).splitlines())

    sidecar = fleet.start("a")
    chat(sidecar)
    wait_for("the receipt", database.receipts)
    # Killed, so that one summary later covers both this receipt and one that the warehouse never gets.
    sidecar.process.kill()
    sidecar = fleet.start("a", url="")
    chat(sidecar, "chat")
    assert sidecar.process.stop() == 0
    fleet.run("export", "--resume", "billing", *fleet.files("a"))
    month = fleet.month("a")

    fleet.set_clock(days=3)
    retention, (closed_port,) = 'ledger.retention = "1 day"', free_ports(1)
    sidecar = fleet.start("a", url=f"postgres://127.0.0.1:{closed_port}/books", settings=retention)
    wait_for("a notice", lambda: "warehouse" in notices(sidecar))
    assert sidecar.process.stop() == 0
    assert in_file() == 2
    sidecar = fleet.start("a", url="", settings=retention)
    wait_for("retention", lambda: in_file() == 0)
    chat(sidecar)
    assert sidecar.process.stop() == 0

    fleet.ship("a")
    fleet.set_clock(days=400)
    assert len(database.receipts()) == 2
    assert [
        row["requests"] for row in json.loads(fleet.run("report", "--format", "json", *fleet.warehouse))["rows"]
    ] == [1, 2]
    fleet.assert_same("a", COMMANDS[0], f"statement --month {month} --format json --in-service")
    fleet.run("audit", *fleet.warehouse)


def test_an_audit_notices_what_was_changed_in_the_warehouse(fleet, database):
    sidecar = fleet.start("a")
    chat(sidecar), chat(sidecar, "chat")
    assert sidecar.process.stop() == 0
    of_tenant = "(SELECT payer FROM entries WHERE tenant = '{}')".format
    for index, (change, finding) in enumerate([
        ("UPDATE entries SET tenant = 'chat' WHERE tenant = 'search'", "was altered"),
        ("DELETE FROM entries WHERE sequence = (SELECT max(sequence) FROM entries)", "is missing"),
        ("UPDATE days SET charge = charge + 1", "sums for the day"),
        ("UPDATE quarters SET facility_energy = 0", "sums for the day"),
        (f"UPDATE entries SET payer = {of_tenant('chat')} WHERE tenant = 'search'", "sums for the day"),
        (f"UPDATE days SET day = day - interval '48 hours' WHERE payer = {of_tenant('chat')}", "sums for the day"),
    ]):  # fmt: skip
        copy = Database(database.server, f"{database.name}_{index}")
        database.server.sql(f"CREATE DATABASE {copy.name} TEMPLATE {database.name}")
        copy.sql(f"SET search_path = submeter_private; {change}")
        assert finding in fleet.refusal("audit", "--warehouse", copy.url), change


def test_ledgers_of_every_format_make_the_schema_at_once_and_a_later_schema_is_refused(fleet, database):
    assert "holds no ledger" in fleet.refusal("report", *fleet.warehouse)
    names = [f"ledger-{version}" for version in (1, 2, 3)]
    for name in names:
        (fleet.folder / name / "ledger").mkdir(parents=True)
        shutil.copy(HERE.parent / "fixtures" / name / "ledger.sqlite", fleet.folder / name / "ledger")
    # They are all let go together, at the lock under which the schema is made.
    lock = "SELECT pg_advisory_lock(('x' || encode('submeter', 'hex'))::bit(64)::bigint)"
    with ThreadPoolExecutor(len(names)) as pool, database.holding(lock) as wait_for_stall:
        shipping = [pool.submit(fleet.ship, name, "--instance", name) for name in names]
        wait_for_stall(len(names))
    assert all("Shipped" in one.result() for one in shipping)
    fleet.assert_same(names, "report --format json --by tenant,model,hour", "export --overhead", "audit")

    database.sql("UPDATE submeter_private.schema_version SET version = version + 1")
    for command in (["report"], ["ship", *fleet.files(names[0])]):
        assert "upgrade submeter" in fleet.refusal(*command, *fleet.warehouse)


def test_tls_and_passwords_work_as_in_libpq_and_no_password_is_shown(fleet, tmp_path):
    for name in ("own", "other"):
        (tmp_path / name).mkdir()
        stores.make_certificates(tmp_path / name)
    (tmp_path / "a/ledger").mkdir(parents=True)
    shutil.copy(HERE.parent / "fixtures/ledger-2/ledger.sqlite", tmp_path / "a/ledger")
    with postgres(COMPONENTS / "postgresql/bin") as secure:
        secure.sql("CREATE USER shipper PASSWORD 'hunter2'; CREATE DATABASE books OWNER shipper")

        def attempt(query, host="localhost", login="shipper:hunter2", **variables):
            url = f"postgres://{login}@{host}:{secure.port}/books?{query}"
            done = fleet.attempt("ship", *fleet.files("a"), "--warehouse", url, HOME=str(tmp_path), **variables)
            assert "hunter" not in done.stdout + done.stderr
            return done.stderr if done.returncode else "ok"

        assert "does not support TLS" in attempt("sslmode=require")
        secure.crash()
        secure.write("server.crt", (tmp_path / "own/server.pem").read_text())
        secure.write("server.key", (tmp_path / "own/server.key").read_text())
        secure.write("ca.crt", (tmp_path / "own/ca.pem").read_text())
        secure.write("pg_hba.conf", "hostssl all shipper 127.0.0.1/32 scram-sha-256\n")
        secure.as_owner("pg_ctl", "start", "--log", "log", "-o", "-c ssl=on -c ssl_ca_file=ca.crt")

        own, other = "sslrootcert=own/ca.pem", "sslrootcert=other/ca.pem"
        assert attempt("") == attempt("sslmode=require&channel_binding=require") == "ok"
        assert attempt(f"sslmode=verify-full&{own}") == attempt(f"sslmode=verify-ca&{own}", "127.0.0.1") == "ok"
        assert attempt("sslrootcert=system", SSL_CERT_FILE="own/ca.pem") == "ok"
        assert attempt("", login="shipper", PGPASSWORD="hunter2") == "ok"
        assert "not valid for name" in attempt(f"sslmode=verify-full&{own}", "127.0.0.1")
        assert "invalid peer certificate" in attempt(f"sslmode=require&{other}")
        assert "invalid peer certificate" in attempt("sslmode=verify-full", SSL_CERT_FILE="other/ca.pem")
        assert "sslrootcert" in attempt("sslmode=verify-ca")
        assert "no encryption" in attempt("sslmode=disable")
        assert "password authentication failed" in attempt("", login="shipper:hunter3")
        assert "%40" in attempt("", login="shipper:a@hunter2")

        secure.write("pg_hba.conf", "hostssl all shipper 127.0.0.1/32 trust clientcert=verify-ca\n")
        secure.as_owner("pg_ctl", "reload")
        wait_for("the reload", lambda: "client certificate" in attempt(""))
        assert attempt("sslcert=own/server.pem&sslkey=own/server.key") == "ok"
