//! Records to rows and back. Columns are in the schema's order.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use rusqlite::types::{FromSqlError, Type};
use rusqlite::{Connection, Error, OptionalExtension, Result, Row, params};
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{Account, Posting, State};
use crate::receipt::{Outcome, Price, Receipt, StatedRates, Tokens};
use crate::units::{Grams, Joules, Money, Seconds, Usage};

pub fn insert_receipt(connection: &Connection, receipt: &Receipt) -> Result<()> {
    let (tokens, count) = (receipt.tokens, |count: Option<u64>| count.map(|count| count.min(i64::MAX as u64) as i64));
    let own = params![
        receipt.id.as_bytes(),
        receipt.instance,
        receipt.upstream,
        receipt.tenant,
        serde_json::to_string(&receipt.tags).unwrap_or_default(),
        receipt.trace_id.to_be_bytes(),
        receipt.model,
        receipt.operation,
        receipt.http_status,
        receipt.outcome.name(),
        receipt.started_at.as_microsecond(),
        receipt.ended_at.as_microsecond(),
        receipt.duration.raw(),
        receipt.time_to_first_token.map(Seconds::raw),
        count(tokens.input),
        count(tokens.cached),
        count(tokens.output),
        count(tokens.reasoning),
        tokens.from_server,
        receipt.energy_source,
        receipt.energy_measured_fraction,
        receipt.charge.map(Money::raw),
        serde_json::to_string(&receipt.span).unwrap_or_default(),
    ];
    let sql = "INSERT INTO receipts VALUES (NULL, ?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?, ?,?,?,?,?,?,?)";
    insert(connection, sql, own, (receipt.usage, receipt.price), &receipt.rates)
}

pub fn insert_posting(connection: &Connection, posting: &Posting) -> Result<()> {
    let own = params![posting.account.name(), posting.ended_at.as_microsecond(), posting.unmeasured.raw()];
    insert(
        connection,
        "INSERT INTO overhead VALUES (NULL, ?,?,?, ?,?,?,?,?,?,?)",
        own,
        (posting.usage, posting.price),
        &posting.rates,
    )
}

/// Both tables end with the same amounts.
fn insert(
    connection: &Connection,
    sql: &str,
    own: &[&dyn rusqlite::ToSql],
    (usage, price): (Usage, Price),
    rates: &StatedRates,
) -> Result<()> {
    let amounts = params![
        usage.seconds.raw(),
        usage.joules.raw(),
        price.facility_energy.raw(),
        price.electricity.raw(),
        price.hardware.raw(),
        price.carbon.raw(),
        rates_id(connection, rates)?,
    ];
    connection.prepare_cached(sql)?.execute([own, amounts].concat().as_slice()).map(drop)
}

fn rates_id(connection: &Connection, rates: &StatedRates) -> Result<i64> {
    let key = params![rates.currency, rates.json.get()];
    let mut find = connection.prepare_cached("SELECT id FROM rates WHERE currency = ? AND json = ?")?;
    match find.query_row(key, |row| row.get(0)).optional()? {
        Some(id) => Ok(id),
        None => connection.query_row("INSERT INTO rates VALUES (NULL, ?, ?) RETURNING id", key, |row| row.get(0)),
    }
}

pub fn read_state(connection: &Connection, state: State) -> Result<Option<String>> {
    connection.query_row("SELECT value FROM state WHERE key = ?", [state.key()], |row| row.get(0)).optional()
}

pub fn write_state(connection: &Connection, state: State, value: &str) -> Result<()> {
    connection.prepare_cached("INSERT OR REPLACE INTO state VALUES (?, ?)")?.execute([state.key(), value]).map(drop)
}

/// Reads rows, fetching each set of rates once.
pub struct Decoder<'a> {
    connection: &'a Connection,
    rates: HashMap<i64, Arc<StatedRates>>,
}

impl<'a> Decoder<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        Self { connection, rates: HashMap::new() }
    }

    pub fn receipt(&mut self, row: &Row<'_>) -> Result<Receipt> {
        let count = |column| Ok::<_, Error>(row.get::<_, Option<i64>>(column)?.map(i64::unsigned_abs));
        let (usage, price, rates) = self.amounts(row, 24)?;
        Ok(Receipt {
            sequence: count(0)?,
            id: Uuid::from_bytes(row.get(1)?),
            instance: row.get(2)?,
            upstream: row.get(3)?,
            tenant: row.get(4)?,
            tags: decode(row, 5, |text| serde_json::from_str(text).ok())?,
            trace_id: u128::from_be_bytes(row.get(6)?),
            model: row.get(7)?,
            operation: row.get(8)?,
            http_status: row.get(9)?,
            outcome: decode(row, 10, |name| Outcome::ALL.into_iter().find(|outcome| outcome.name() == name))?,
            started_at: time(row, 11)?,
            ended_at: time(row, 12)?,
            duration: Seconds::from_raw(row.get(13)?),
            time_to_first_token: row.get::<_, Option<i64>>(14)?.map(Seconds::from_raw),
            tokens: Tokens {
                input: count(15)?,
                cached: count(16)?,
                output: count(17)?,
                reasoning: count(18)?,
                from_server: row.get(19)?,
            },
            energy_source: row.get(20)?,
            energy_measured_fraction: row.get(21)?,
            charge: row.get::<_, Option<i64>>(22)?.map(Money::from_raw),
            span: decode(row, 23, |text| serde_json::from_str(text).ok())?,
            usage,
            price,
            rates,
        })
    }

    pub fn posting(&mut self, row: &Row<'_>) -> Result<Posting> {
        let (usage, price, rates) = self.amounts(row, 4)?;
        let account = decode(row, 1, |name| Account::ALL.into_iter().find(|account| account.name() == name))?;
        Ok(Posting {
            account,
            ended_at: time(row, 2)?,
            unmeasured: Seconds::from_raw(row.get(3)?),
            usage,
            price,
            rates,
        })
    }

    fn amounts(&mut self, row: &Row<'_>, first: usize) -> Result<(Usage, Price, Arc<StatedRates>)> {
        let usage =
            Usage { seconds: Seconds::from_raw(row.get(first)?), joules: Joules::from_raw(row.get(first + 1)?) };
        let price = Price {
            facility_energy: Joules::from_raw(row.get(first + 2)?),
            electricity: Money::from_raw(row.get(first + 3)?),
            hardware: Money::from_raw(row.get(first + 4)?),
            carbon: Grams::from_raw(row.get(first + 5)?),
        };
        let id: i64 = row.get(first + 6)?;
        if !self.rates.contains_key(&id) {
            let mut find = self.connection.prepare_cached("SELECT currency, json FROM rates WHERE id = ?")?;
            let json = |row: &Row<'_>| decode(row, 1, |text| RawValue::from_string(text.to_owned()).ok());
            let rates = find.query_row([id], |row| Ok(StatedRates { currency: row.get(0)?, json: json(row)? }))?;
            self.rates.insert(id, Arc::new(rates));
        }
        Ok((usage, price, Arc::clone(&self.rates[&id])))
    }
}

fn decode<T>(row: &Row<'_>, column: usize, read: impl FnOnce(&str) -> Option<T>) -> Result<T> {
    let value = row.get_ref(column)?.as_str().ok().and_then(read);
    value.ok_or_else(|| Error::FromSqlConversionFailure(column, Type::Text, Box::new(FromSqlError::InvalidType)))
}

fn time(row: &Row<'_>, column: usize) -> Result<Timestamp> {
    let microseconds = row.get(column)?;
    Timestamp::from_microsecond(microseconds).map_err(|_| Error::IntegralValueOutOfRange(column, microseconds))
}
