//! Receipts and overhead in SQLite. The schema is private: the export is the contract.

mod reader;
mod rows;
mod schema;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;

pub use self::reader::{Filter, Reader};
pub use self::writer::{Commit, Ledger};
use crate::receipt::{Price, StatedRates};
use crate::units::{Seconds, Usage};

const FILE_NAME: &str = "ledger.sqlite";

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error("cannot use the data folder {0}: {1}; choose another with --data-dir")]
    Folder(PathBuf, std::io::Error),
    #[error("another submeter is serving from {0}; stop it, or give this one its own --data-dir")]
    InUse(PathBuf),
    #[error("there is no ledger in {0}; pass the --data-dir that `submeter serve` uses")]
    Missing(PathBuf),
    #[error("the ledger has format version {found}, and this submeter reads up to {known}; upgrade submeter")]
    Newer { found: u32, known: u32 },
    #[error("the ledger cannot be used: {0}")]
    Sqlite(#[from] rusqlite::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Account {
    Idle,
    Loading,
    Unattributed,
    Adjustment,
}

impl Account {
    pub const ALL: [Self; 4] = [Self::Idle, Self::Loading, Self::Unattributed, Self::Adjustment];

    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Loading => "loading",
            Self::Unattributed => "unattributed",
            Self::Adjustment => "adjustment",
        }
    }
}

/// What an overhead account took over some seconds.
#[derive(Clone, Debug)]
pub struct Posting {
    pub account: Account,
    pub ended_at: Timestamp,
    pub usage: Usage,
    /// Time since the last posting that no reading covered, whoever used it. Only `Idle` carries it.
    pub unmeasured: Seconds,
    pub price: Price,
    pub rates: Arc<StatedRates>,
}

/// Small things that outlast the process.
#[derive(Clone, Copy, Debug)]
pub enum State {
    Weights,
    TimeZone,
    /// The last receipt whose span a collector has accepted.
    SpanCursor,
}

impl State {
    fn key(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::TimeZone => "time_zone",
            Self::SpanCursor => "span_cursor",
        }
    }
}

fn file_in(folder: &Path) -> PathBuf {
    folder.join(FILE_NAME)
}
