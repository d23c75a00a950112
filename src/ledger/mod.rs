//! Receipts, overhead and readings in SQLite. The schema is private: the export is the contract.

mod audit;
mod backup;
mod batch;
mod budget_records;
mod chain;
mod checksum;
mod consumers;
mod cursor;
mod editor;
mod extract;
mod fleet;
mod handle;
mod history;
mod listing;
mod maintenance;
mod queue;
mod reader;
mod readings;
mod repricing;
mod rows;
mod schema;
mod search;
mod settings;
mod start;
mod statements;
mod summary;
mod temporary;
mod values;
mod writer;

#[cfg(test)]
pub mod tests;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::ErrorCode;

pub use self::audit::{Audit, Balance, Chain, Finding};
pub use self::budget_records::{BudgetRecord, BudgetUpdates};
pub use self::chain::Head;
pub use self::consumers::{Consumer, Stream};
pub use self::cursor::{Cursor, CursorName};
pub use self::editor::Editor;
pub use self::extract::{Block, Extract, Mark, Position, RawRow};
pub use self::fleet::{Fleet, FleetReader};
pub use self::handle::{Commit, Durability, Ledger, OverheadUpdate, Withheld};
pub use self::history::Version;
pub use self::listing::{Filter, Listing, Place, ReceiptOrder};
pub use self::reader::Reader;
pub use self::readings::{Reading, ReadingEnd};
pub use self::repricing::{RateSegment, Repricing};
pub use self::settings::LedgerSettings;
pub use self::statements::StoredStatement;
pub use self::summary::{Amounts, Load, Payer, QUARTER_HOUR_MICROS, RequestKey, Summary, SummaryKey};
pub use self::temporary::{Table, TemporaryLedger};
use crate::query_queue::QueueError;

const FILE_NAME: &str = "ledger.sqlite";

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error("cannot use the data folder {0}: {1}; choose another with --data-dir")]
    Folder(PathBuf, std::io::Error),
    #[error("another submeter is serving from {0}; stop it, or give this one its own --data-dir")]
    InUse(PathBuf),
    #[error("there is no ledger in {0}; pass the --data-dir that `submeter serve` uses")]
    Missing(PathBuf),
    #[error("{0} and {1} hold the same ledger, which would be counted twice; pass one of them")]
    Repeated(PathBuf, PathBuf),
    #[error("the ledger has format version {found}, and this submeter reads up to {known}; upgrade submeter")]
    Newer { found: u32, known: u32 },
    #[error("cannot use the export's place in {0}: {1}")]
    Cursor(PathBuf, String),
    #[error("the ledger's summaries are damaged ({0}); restore it from a backup")]
    Damaged(#[from] postcard::Error),
    #[error("the ledger's record of its rates is damaged ({0}); restore it from a backup")]
    DamagedRates(#[from] serde_json::Error),
    #[error("an earlier release is serving from {0}; upgrade it first, since it could not read what this writes")]
    ServedByEarlier(PathBuf),
    #[error("the ledger in {0} has another statement with the number {1}; it was closed apart from the others")]
    OtherStatement(PathBuf, u32),
    #[error("cannot write the backup {0}: {1}")]
    Backup(PathBuf, std::io::Error),
    #[error("the warehouse did not answer within {0:?}; try again")]
    FleetTimeout(Duration),
    #[error(transparent)]
    Warehouse(Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot use a temporary file for a large query: {0}; set TMPDIR to a folder that has room")]
    Temporary(std::io::Error),
    #[error(transparent)]
    Queue(#[from] QueueError),
    #[error("the ledger has been closed")]
    Closed,
    #[error("the ledger cannot be used: {0}")]
    Sqlite(#[from] rusqlite::Error),
}

/// Why a serving process cannot write its ledger.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum WriteFault {
    #[error("another process has locked it; end that process's transaction")]
    Locked,
    #[error("a write has not returned, so its disk is hung or very slow; check the disk or mount")]
    Hung,
    #[error("its disk is full; make room on it")]
    Full,
    #[error("its file is gone; put it back, or restart")]
    Missing,
    #[error("{0}; check its disk, and any quota or limit on file size")]
    Other(String),
}

impl From<rusqlite::Error> for WriteFault {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => Self::Locked,
            Some(ErrorCode::DiskFull) => Self::Full,
            _ => Self::Other(error.to_string()),
        }
    }
}

/// A half-open range of time. An entry is in it if the entry ended in it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Period {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl From<Range<Timestamp>> for Period {
    fn from(time: Range<Timestamp>) -> Self {
        Self { since: Some(time.start), until: Some(time.end) }
    }
}

impl Period {
    pub fn microseconds(self) -> Range<i64> {
        let at = |time: Option<Timestamp>, otherwise: Timestamp| time.unwrap_or(otherwise).as_microsecond();
        at(self.since, Timestamp::MIN)..at(self.until, Timestamp::MAX)
    }
}

/// The keys of the small values that the ledger keeps across restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    /// A UUID that a ledger shares only with its copies.
    Identity,
    /// The boot id of the machine that last served it.
    Boot,
    Weights,
    TimeZone,
    LatencyTarget,
    /// Each change of the fixed rates.
    RatePeriods,
    /// The identity provider's public keys, for a start while it is down.
    SigningKeys,
    /// The sequence number of the last correction, which tells a serving process to count its budgets again.
    LastCorrection,
}

impl State {
    pub fn key(self) -> &'static str {
        match self {
            Self::Identity => "identity",
            Self::Boot => "boot",
            Self::Weights => "weights",
            Self::TimeZone => "time_zone",
            Self::LatencyTarget => "latency_target",
            Self::RatePeriods => "eras",
            Self::SigningKeys => "signing_keys",
            Self::LastCorrection => "last_correction",
        }
    }
}

fn file_in(folder: &Path) -> PathBuf {
    folder.join(FILE_NAME)
}
