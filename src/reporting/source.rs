//! One ledger as reports, statements and exports read it, whether from its file or from the warehouse.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use uuid::Uuid;

use crate::ledger::{
    Amounts, Audit, Cursor, CursorName, Head, LedgerError, Listing, Load, Period, Place, RateSegment, Reader,
    Repricing, State, StoredStatement, Summary, Version,
};
use crate::pricing::RatePeriod;
use crate::receipt::{Entry, Receipt};
use crate::units::Seconds;
use crate::warehouse::LedgerCopy;

const DAY_SECONDS: i64 = 86_400;

type Result<T> = std::result::Result<T, LedgerError>;

pub enum Source {
    File(Reader),
    Warehouse(LedgerCopy),
}

impl From<Reader> for Source {
    fn from(reader: Reader) -> Self {
        Self::File(reader)
    }
}

/// Declares methods that both kinds have. `Reader` documents them.
macro_rules! from_either {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)+) => {
        $(pub fn $name(&self, $($argument: $kind),*) -> Result<$result> {
            match self {
                Self::File(reader) => reader.$name($($argument),*),
                Self::Warehouse(copy) => Ok(copy.$name($($argument),*)?),
            }
        })+
    };
}

impl Source {
    from_either! {
        fn identity() -> String;
        fn instance() -> String;
        fn last_sequence() -> u64;
        fn state(state: State) -> Option<String>;
        fn rate_periods() -> Vec<RatePeriod>;
        fn repricings() -> Vec<Repricing>;
        fn in_service() -> Option<(Timestamp, Timestamp)>;
        fn has_entries_after(time: Range<Timestamp>, sequence: u64) -> bool;
        fn first_reading() -> Option<Timestamp>;
        fn time_in_readings(time: Range<Timestamp>) -> Seconds;
        fn summaries(period: Period, each: impl FnMut(Timestamp, Vec<Summary<'_>>)) -> ();
        fn totals(period: Period, each: impl FnMut(Summary<'_>)) -> Vec<(Timestamp, Load)>;
        fn find_receipt(id: &str, is_wanted: &dyn Fn(&Receipt) -> bool) -> Option<Arc<Receipt>>;
        fn list_receipts(listing: &Listing) -> Vec<Place>;
        fn corrections_of(id: Uuid) -> Vec<Entry>;
        fn statement_headings() -> Vec<String>;
        fn copy_statement_body(id: Uuid, out: &mut dyn Write) -> bool;
        fn save_statement(statement: &StoredStatement) -> ();
    }

    /// Calls `each` with the entries of `period` in sequence, from after the first of `sequences` up to the second.
    pub fn entries<E: From<LedgerError>>(
        &self,
        period: Period,
        sequences: (u64, u64),
        each: impl FnMut(Entry) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        match self {
            Self::File(reader) => reader.entries(period, sequences, each),
            Self::Warehouse(copy) => copy.entries(period, sequences, each),
        }
    }

    /// Calls `each` once for each quarter hour of `period`, in order, with one sum for each payer and no timings.
    ///
    /// `summaries` divides a quarter hour as it happens to be stored, which changes any figure but an exact sum. This
    /// gives the same from a file and from the warehouse, and holds one day at a time.
    pub fn whole_quarters(&self, period: Period, mut each: impl FnMut(Timestamp, Vec<Summary<'_>>)) -> Result<()> {
        for day in self.days(period)? {
            let mut quarters = BTreeMap::<Timestamp, BTreeMap<Vec<u8>, Amounts>>::new();
            self.summaries(day, |quarter, summaries| {
                let sums = quarters.entry(quarter).or_default();
                for Summary { payer, currency, amounts, .. } in summaries {
                    *sums.entry(postcard::to_stdvec(&(payer, currency)).unwrap_or_default()).or_default() += amounts;
                }
            })?;
            for (quarter, sums) in &quarters {
                let summaries = sums.iter().map(|(key, &amounts)| {
                    let (payer, currency) = postcard::from_bytes(key)?;
                    Ok(Summary { payer, currency, amounts, timings: Vec::new() })
                });
                each(*quarter, summaries.collect::<Result<_>>()?);
            }
        }
        Ok(())
    }

    /// Divides `period` at each midnight in UTC while the ledger was in service.
    fn days(&self, period: Period) -> Result<Vec<Period>> {
        let (first, last) = self.in_service()?.unwrap_or_default();
        let (start, end) = (period.since.unwrap_or(first).max(first), period.until.unwrap_or(last).min(last));
        let days = start.as_second().div_euclid(DAY_SECONDS) + 1..end.as_second().div_euclid(DAY_SECONDS) + 1;
        let midnights = days.filter_map(|day| Timestamp::from_second(day * DAY_SECONDS).ok()).map(Some);
        let ends = [period.since].into_iter().chain(midnights).chain([period.until]);
        Ok(ends.tuple_windows().map(|(since, until)| Period { since, until }).collect())
    }

    pub fn file(&self) -> Option<&Reader> {
        if let Self::File(reader) = self { Some(reader) } else { None }
    }

    /// Where the ledger is, as it follows "the ledger in".
    pub fn place(&self) -> Result<String> {
        Ok(match self {
            Self::File(reader) => reader.folder.display().to_string(),
            Self::Warehouse(copy) => format!("the warehouse for {:?}", copy.instance()?),
        })
    }

    /// How many entries the sidecar is known to have that this source lacks.
    pub fn backlog(&self) -> Result<u64> {
        Ok(if let Self::Warehouse(copy) = self { copy.backlog() } else { 0 })
    }

    pub fn audit(&self, period: Period, kept: Option<Head>) -> Result<Audit> {
        match self {
            Self::File(reader) => Audit::run(reader, period, kept),
            Self::Warehouse(copy) => Ok(copy.audit(period, kept)?),
        }
    }

    /// The last sequence number that the export of this name wrote.
    pub fn export_position(&self, name: &CursorName) -> Result<u64> {
        match self {
            Self::File(reader) => Cursor::named(&reader.folder, name).read(),
            Self::Warehouse(copy) => Ok(copy.export_position(name)?),
        }
    }

    pub fn save_export_position(&self, name: &CursorName, sequence: u64) -> Result<()> {
        match self {
            Self::File(reader) => Cursor::named(&reader.folder, name).write(sequence),
            Self::Warehouse(copy) => Ok(copy.save_export_position(name, sequence)?),
        }
    }

    pub fn version(&self) -> Result<Version> {
        Ok(Version { last_sequence: self.last_sequence()?, repricings: self.repricings()?.len() })
    }

    /// Whether `time` has gained entries or corrected rates after `version`.
    pub fn has_changed(&self, time: Range<Timestamp>, version: Version) -> Result<bool> {
        let overlaps = |repricing: &Repricing| repricing.time.start < time.end && time.start < repricing.time.end;
        Ok(self.repricings()?.iter().skip(version.repricings).any(overlaps)
            || self.has_entries_after(time, version.last_sequence)?)
    }

    /// Divides `time` by the fixed rates that hold for it, as corrected.
    pub fn rate_segments(&self, time: Range<Timestamp>) -> Result<Vec<RateSegment>> {
        Ok(RateSegment::over(time, &self.rate_periods()?, &self.repricings()?))
    }

    /// Returns how much of `time` a sensor covered.
    ///
    /// The readings say so. Before there were any, it is the time of the entries less what they call unmeasured.
    pub fn measured(&self, time: Range<Timestamp>) -> Result<Seconds> {
        let first_reading = self.first_reading()?;
        let (start, split) = (time.start, first_reading.map_or(time.end, |first| first.min(time.end)));
        let mut measured = Seconds::default();
        if start < split {
            self.totals(Period::from(start..split), |one| {
                measured += one.amounts.usage.seconds - one.amounts.unmeasured
            })?;
        }
        if first_reading.is_some() {
            measured += self.time_in_readings(time)?;
        }
        Ok(measured)
    }
}
