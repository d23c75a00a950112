//! Sums of the receipts and overhead in one ledger or several.

mod demand;
mod drilldown;
mod group;
mod latency;
mod overview;
mod period;
mod query;
mod ranking;
mod receipts;
mod records;
mod series;
mod tables;

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

pub use self::demand::Demand;
pub use self::drilldown::{Drilldown, Level};
pub use self::group::Dimension;
use self::latency::Latency;
pub use self::latency::LatencyTarget;
pub use self::overview::write_overview;
pub use self::period::{TimeSpec, period_between};
pub use self::query::ReportQuery;
pub use self::ranking::{RankOrder, RankPage};
pub use self::receipts::{ListedReceipt, ReceiptPage};
use crate::ledger::{Amounts, LedgerError, Load, Payer, Period, RequestKey, State, Summary};
use crate::receipt::{Account, Receipt};
use crate::reporting::groups::{Groups, Sum};
use crate::reporting::output::{Format, write_json};
use crate::reporting::source::Source;
use crate::units::{Money, Seconds};

/// The ledgers, period, time zone and latency target of a report.
pub struct Scope {
    pub sources: Vec<Source>,
    pub period: Period,
    pub zone: TimeZone,
    pub target: LatencyTarget,
}

impl Scope {
    /// Creates a scope over all time, with the time zone and latency target last stored in the first ledger.
    pub fn with_stored_settings(sources: Vec<Source>) -> Result<Self, LedgerError> {
        let stored = |state| sources.first().map_or(Ok(None), |source| source.state(state));
        let zone = stored(State::TimeZone)?.and_then(|name| TimeZone::get(&name).ok()).unwrap_or(TimeZone::UTC);
        let target =
            stored(State::LatencyTarget)?.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
        Ok(Self { sources, period: Period::default(), zone, target })
    }

    /// Leaves out the ledgers that were not in service in the period, for figures that count each one as a machine.
    pub fn in_service_only(self) -> Result<Self, LedgerError> {
        let (period, mut sources) = (self.period.microseconds(), Vec::new());
        let overlaps = |(first, last): (Timestamp, Timestamp)| {
            first.as_microsecond() < period.end && period.start < last.as_microsecond()
        };
        for source in self.sources {
            if source.in_service()?.is_some_and(overlaps) {
                sources.push(source);
            }
        }
        Ok(Self { sources, ..self })
    }

    /// Looks up a receipt in each ledger, and returns it with the first that has it.
    pub fn find_receipt(&self, id: &str) -> Result<Option<(&Source, Arc<Receipt>)>, LedgerError> {
        let find = |source| Ok(Source::find_receipt(source, id.trim(), &|_| true)?.map(|receipt| (source, receipt)));
        self.sources.iter().find_map(|source| find(source).transpose()).transpose()
    }
}

/// The sums for one row of a report.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Sums {
    pub amounts: Amounts,
    /// The cost in each currency, in their order, since different currencies cannot be added up.
    cost: Vec<(String, Money)>,
    pub latency: Latency,
    /// All the time that every instance metered in this row's part of the period.
    metered: Seconds,
}

impl Sums {
    fn add(&mut self, amounts: Amounts, currency: &str) {
        self.amounts += amounts;
        self.add_cost(amounts.price.cost(), currency);
    }

    fn add_cost(&mut self, cost: Money, currency: &str) {
        match self.cost.binary_search_by(|(own, _)| own.as_str().cmp(currency)) {
            Ok(index) => self.cost[index].1 += cost,
            Err(index) => {
                self.cost.reserve_exact(1);
                self.cost.insert(index, (currency.to_owned(), cost));
            }
        }
    }

    fn is_one_currency(&self) -> bool {
        self.cost.len() <= 1
    }

    pub fn currency(&self) -> Option<&str> {
        self.cost.first().map(|(currency, _)| currency.as_str()).filter(|_| self.is_one_currency())
    }

    fn per_million_output_tokens(&self, amount: f64) -> Option<f64> {
        ratio(amount * 1e6, self.amounts.output_tokens as f64)
    }

    pub fn utilization(&self) -> Option<f64> {
        ratio(self.amounts.usage.seconds.to_f64(), self.metered.to_f64())
    }
}

impl Sum for Sums {
    fn merge(&mut self, other: &Self) {
        self.amounts += other.amounts;
        other.cost.iter().for_each(|(currency, cost)| self.add_cost(*cost, currency));
        self.latency.merge(&other.latency);
        self.metered = other.metered;
    }

    fn heap_bytes(&self) -> usize {
        self.cost.capacity() * size_of::<(String, Money)>() + self.latency.heap_bytes()
    }
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

/// The value of each dimension.
pub type Key = Vec<Option<String>>;

/// Usage, cost and latency, grouped by some dimensions.
pub struct Report {
    by: Vec<Dimension>,
    target: LatencyTarget,
    /// The rows, sorted by key. A key has one row for each of its currencies.
    pub rows: Vec<(Key, Sums)>,
    pub requests: Sums,
    /// The overhead in each of `Account::ALL`.
    pub overhead: [Sums; 4],
    /// The totals of requests and overhead together.
    pub metered: Sums,
    pub demand: Demand,
    /// Whether it is for one tenant, who may not see the overhead and the metered totals: they give away the others'.
    is_for_tenant: bool,
}

/// A report's rows before they are sorted. They take little memory, however many there are.
struct Rows {
    /// By key, and then by currency.
    groups: Groups<Sums>,
    /// By the dimensions that divide time.
    metered: HashMap<Key, Seconds>,
}

impl Report {
    pub fn read(scope: &Scope, by: Vec<Dimension>) -> Result<Self, LedgerError> {
        Self::read_requests(scope, by, |_| true)
    }

    /// Reads the report that one tenant may see. `is_own` picks it out by the name on a receipt.
    pub fn read_own(scope: &Scope, by: Vec<Dimension>, is_own: impl Fn(&str) -> bool) -> Result<Self, LedgerError> {
        Ok(Self { is_for_tenant: true, ..Self::read_requests(scope, by, is_own)? })
    }

    fn read_requests(scope: &Scope, by: Vec<Dimension>, is_wanted: impl Fn(&str) -> bool) -> Result<Self, LedgerError> {
        let (mut demand, mut all) = (Demand::default(), Vec::new());
        let (mut report, rows) = Self::scan(
            scope,
            by,
            |request| is_wanted(request.tenant),
            |ledger, quarter, summaries| demand.add(ledger, quarter, Load::of(summaries)),
        )?;
        report.drain(rows, |_, key, sums| {
            all.push((key, sums));
            Ok(())
        })?;
        Ok(Self { rows: all, demand, ..report })
    }

    /// Reads the ledgers, and returns the report without its rows and its requests' totals, which `drain` gives.
    ///
    /// `observe` sees all summaries, each time with their ledger's index and the start of their quarter hour.
    fn scan(
        scope: &Scope,
        by: Vec<Dimension>,
        is_wanted: impl Fn(&RequestKey<'_>) -> bool,
        mut observe: impl FnMut(usize, Timestamp, &[Summary<'_>]),
    ) -> Result<(Self, Rows), LedgerError> {
        let mut rows = Rows { groups: Groups::default(), metered: HashMap::new() };
        let (mut overhead, mut metered) = (<[Sums; 4]>::default(), Sums::default());
        for (ledger, source) in scope.sources.iter().enumerate() {
            let instance = source.instance()?;
            source.summaries(scope.period, |quarter, summaries| {
                observe(ledger, quarter, &summaries);
                let time: Key = by.iter().map(|dimension| dimension.of_time(quarter, &instance, &scope.zone)).collect();
                for Summary { payer, currency, amounts, timings } in &summaries {
                    metered.add(*amounts, currency);
                    if let Payer::Overhead(account) = payer {
                        overhead[*account as usize].add(*amounts, currency);
                    }
                    let Some(request) = payer.request().filter(|request| is_wanted(request)) else { continue };
                    let key = by.iter().zip(&time);
                    let key = key.map(|(by, time)| time.as_deref().or_else(|| by.of_request(request, &instance)));
                    rows.groups.add(key.chain([Some(*currency)]), |row| {
                        row.amounts += *amounts;
                        timings.iter().for_each(|timing| row.latency.add(*timing, scope.target));
                    });
                }
                *rows.metered.entry(time).or_default() += Load::of(&summaries).seconds;
            })?;
        }
        let requests = Sums { metered: metered.amounts.usage.seconds, ..Sums::default() };
        let (target, demand) = (scope.target, Demand::default());
        Ok((Self { by, target, rows: Vec::new(), requests, overhead, metered, demand, is_for_tenant: false }, rows))
    }

    /// Hands each row to `each` in the order of their keys, and adds it to the requests' totals.
    fn drain(
        &mut self,
        rows: Rows,
        mut each: impl FnMut(&Self, Key, Sums) -> io::Result<()>,
    ) -> Result<(), LedgerError> {
        let all = rows.groups.sorted().map_err(LedgerError::Temporary)?.try_for_each(|group| {
            let (mut key, mut row) = group?;
            let currency = key.pop().flatten().unwrap_or_default();
            self.requests.add(row.amounts, &currency);
            self.requests.latency.merge(&row.latency);
            let time = self.by.iter().zip(&key).map(|(by, value)| value.clone().filter(|_| by.divides_time()));
            row.metered = rows.metered.get(&Key::from_iter(time)).copied().unwrap_or_default();
            row.add_cost(row.amounts.price.cost(), &currency);
            each(self, key, row)
        });
        all.map_err(LedgerError::Temporary)
    }

    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Table => self.write_tables(out),
            Format::Json => write_json(out, self),
            Format::Csv => self.write_csv(out),
        }
    }

    fn accounts(&self) -> impl Iterator<Item = (&'static str, &Sums)> {
        Account::ALL.into_iter().map(Account::name).zip(&self.overhead)
    }
}
