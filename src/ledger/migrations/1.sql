-- Times are Unix microseconds. Amounts are microseconds, microjoules, billionths of the currency and nanograms.

CREATE TABLE rates (id INTEGER PRIMARY KEY, currency TEXT NOT NULL, json TEXT NOT NULL, UNIQUE (currency, json)) STRICT;

-- Receipts and postings share one sequence, so that one cursor follows both. A posting has an account.
CREATE TABLE entries (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    id BLOB NOT NULL UNIQUE,
    instance TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at INTEGER NOT NULL,
    seconds INTEGER NOT NULL,
    energy INTEGER NOT NULL,
    energy_source TEXT NOT NULL,
    facility_energy INTEGER NOT NULL,
    electricity_cost INTEGER NOT NULL,
    hardware_cost INTEGER NOT NULL,
    carbon INTEGER NOT NULL,
    rates INTEGER NOT NULL,
    account TEXT,
    unmeasured INTEGER,
    upstream TEXT,
    tenant TEXT,
    tags TEXT,
    trace_id BLOB,
    model TEXT,
    operation TEXT,
    http_status INTEGER,
    outcome TEXT,
    duration INTEGER,
    time_to_first_token INTEGER,
    input_tokens INTEGER,
    cached_tokens INTEGER,
    output_tokens INTEGER,
    reasoning_tokens INTEGER,
    tokens_from_server INTEGER,
    energy_measured_fraction REAL,
    charge INTEGER,
    span TEXT
) STRICT;

-- The last checkpoint of each entry that is not final yet. The next start enters what a crash left here.
CREATE TABLE open AS SELECT * FROM entries;
CREATE UNIQUE INDEX open_by_id ON open (id);

-- The sums of the entries from `first` to `last` that ended in the quarter hour that begins at `quarter`.
CREATE TABLE blocks (
    quarter INTEGER NOT NULL,
    first INTEGER NOT NULL,
    last INTEGER NOT NULL,
    summaries BLOB NOT NULL
) STRICT;
CREATE INDEX blocks_by_quarter ON blocks (quarter, first, last);
CREATE INDEX blocks_by_last ON blocks (last);
-- The blocks whose entries retention has yet to delete.
CREATE TABLE whole_blocks (quarter INTEGER NOT NULL, last INTEGER NOT NULL, PRIMARY KEY (quarter, last)) STRICT, WITHOUT ROWID;

-- Entries whose spans a collector has rejected.
CREATE TABLE unsent (sequence INTEGER PRIMARY KEY) STRICT;
-- Entries that did not fit their table, as JSON.
CREATE TABLE odd (json TEXT NOT NULL, reason TEXT NOT NULL) STRICT;
CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
