//! Reads a ledger, also while it is being written.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::{Connection, OpenFlags};

use super::rows::{Decoder, read_state};
use super::{LedgerError, Posting, State, file_in, schema};
use crate::receipt::Receipt;

/// Half-open, by the time of ending.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// A sequence number.
    pub after: u64,
    pub limit: Option<u32>,
}

impl Filter {
    fn bounds(&self) -> (i64, i64) {
        (
            self.since.map_or(i64::MIN, |time| time.as_microsecond()),
            self.until.map_or(i64::MAX, |time| time.as_microsecond()),
        )
    }
}

pub struct Reader(Connection);

impl Reader {
    pub fn open(folder: &Path) -> Result<Self, LedgerError> {
        if !file_in(folder).try_exists().map_err(|error| LedgerError::Folder(folder.to_owned(), error))? {
            return Err(LedgerError::Missing(folder.to_owned()));
        }
        let connection = Connection::open_with_flags(
            file_in(folder),
            OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        connection.busy_timeout(Duration::from_secs(5))?;
        match schema::version(&connection)? {
            0 => Err(LedgerError::Missing(folder.to_owned())),
            _ => Ok(Self(connection)),
        }
    }

    /// Until the reader is dropped, it sees the ledger as it is now.
    pub fn freeze(&self) -> Result<(), LedgerError> {
        Ok(self.0.execute_batch("BEGIN")?)
    }

    pub fn state(&self, state: State) -> Result<Option<String>, LedgerError> {
        Ok(read_state(&self.0, state)?)
    }

    /// In the order of their sequence numbers, one at a time.
    pub fn receipts<E: From<LedgerError>>(
        &self,
        filter: Filter,
        mut each: impl FnMut(Receipt) -> Result<(), E>,
    ) -> Result<(), E> {
        let sql =
            "SELECT * FROM receipts WHERE sequence > ? AND +ended_at >= ? AND +ended_at < ? ORDER BY sequence LIMIT ?";
        let (since, until) = filter.bounds();
        let arguments =
            (i64::try_from(filter.after).unwrap_or(i64::MAX), since, until, filter.limit.map_or(-1, i64::from));
        let (mut statement, mut decoder) =
            (self.0.prepare_cached(sql).map_err(LedgerError::from)?, Decoder::new(&self.0));
        let mut rows = statement.query_map(arguments, |row| decoder.receipt(row)).map_err(LedgerError::from)?;
        rows.try_for_each(|receipt| each(receipt.map_err(LedgerError::from)?))
    }

    pub fn postings(&self, filter: Filter, mut each: impl FnMut(Posting)) -> Result<(), LedgerError> {
        let mut statement = self.0.prepare("SELECT * FROM overhead WHERE ended_at >= ? AND ended_at < ?")?;
        let mut decoder = Decoder::new(&self.0);
        let mut rows = statement.query_map(filter.bounds(), |row| decoder.posting(row))?;
        Ok(rows.try_for_each(|posting| posting.map(&mut each))?)
    }
}
