//! The tables. A released migration is never edited: a change is a new one.

use rusqlite::Connection;

use super::LedgerError;

/// Times are Unix microseconds. Amounts are microseconds, microjoules, billionths of the currency and nanograms.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE rates (id INTEGER PRIMARY KEY, currency TEXT NOT NULL, json TEXT NOT NULL, UNIQUE (currency, json)) STRICT;
    CREATE TABLE receipts (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT,
        id BLOB NOT NULL UNIQUE,
        instance TEXT NOT NULL,
        upstream TEXT NOT NULL,
        tenant TEXT NOT NULL,
        tags TEXT NOT NULL,
        trace_id BLOB NOT NULL,
        model TEXT,
        operation TEXT NOT NULL,
        http_status INTEGER,
        outcome TEXT NOT NULL,
        started_at INTEGER NOT NULL,
        ended_at INTEGER NOT NULL,
        duration INTEGER NOT NULL,
        time_to_first_token INTEGER,
        input_tokens INTEGER,
        cached_tokens INTEGER,
        output_tokens INTEGER,
        reasoning_tokens INTEGER,
        tokens_from_server INTEGER NOT NULL,
        energy_source TEXT NOT NULL,
        energy_measured_fraction REAL NOT NULL,
        charge INTEGER,
        span TEXT NOT NULL,
        seconds INTEGER NOT NULL,
        energy INTEGER NOT NULL,
        facility_energy INTEGER NOT NULL,
        electricity_cost INTEGER NOT NULL,
        hardware_cost INTEGER NOT NULL,
        carbon INTEGER NOT NULL,
        rates INTEGER NOT NULL REFERENCES rates
    ) STRICT;
    CREATE INDEX receipts_by_end ON receipts (ended_at);
    CREATE TABLE overhead (
        sequence INTEGER PRIMARY KEY AUTOINCREMENT,
        account TEXT NOT NULL,
        ended_at INTEGER NOT NULL,
        unmeasured INTEGER NOT NULL,
        seconds INTEGER NOT NULL,
        energy INTEGER NOT NULL,
        facility_energy INTEGER NOT NULL,
        electricity_cost INTEGER NOT NULL,
        hardware_cost INTEGER NOT NULL,
        carbon INTEGER NOT NULL,
        rates INTEGER NOT NULL REFERENCES rates
    ) STRICT;
    CREATE INDEX overhead_by_end ON overhead (ended_at);
    CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
"];

/// Refuses a ledger from a later release, before anything is written to it.
pub fn version(connection: &Connection) -> Result<u32, LedgerError> {
    let (found, known) =
        (connection.pragma_query_value(None, "user_version", |row| row.get(0))?, MIGRATIONS.len() as u32);
    if found > known { Err(LedgerError::Newer { found, known }) } else { Ok(found) }
}

pub fn migrate(connection: &mut Connection) -> Result<(), LedgerError> {
    for (reached, migration) in (1u32..).zip(MIGRATIONS).skip(version(connection)? as usize) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", reached)?;
        transaction.commit()?;
    }
    Ok(())
}
