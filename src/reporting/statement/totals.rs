//! A month's sums, before overhead is allocated. A closed statement stores them as JSON, so a field's name is part of
//! the ledger's format.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use derive_more::{AddAssign, Sub};
use itertools::Itertools;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::Rule;
use crate::ledger::{Amounts, RequestKey, Version};
use crate::pricing::{Factor, RatePeriod, Terms};
use crate::receipt::Outcome;
use crate::reporting::groups::Sum;
use crate::reporting::report::Dimension;
use crate::reporting::spool::Spool;
use crate::units::{Grams, Litres, Money, Seconds};

/// What a month's sums were read with, apart from the ledgers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Basis {
    /// The month's first day.
    pub month: Date,
    pub time_zone: String,
    pub period: Range<Timestamp>,
    /// Whether the month had ended.
    pub is_complete: bool,
    /// What is priced in another currency is left out. None takes in all, for sums that show no money.
    pub currency: Option<String>,
    pub rule: Rule,
    /// Whether each ledger's hardware counts only from its first entry to its last.
    pub in_service_only: bool,
    /// A peak price and a contract's factor, which are often known only later, and override the recorded ones.
    pub peak_per_kw_month: Option<f64>,
    pub contract: Option<Factor>,
    /// Whether the settings had a rate card, which makes requests without a charge worth pointing out.
    pub has_rate_cards: bool,
}

impl Basis {
    pub fn currency(&self) -> &str {
        self.currency.as_deref().unwrap_or_default()
    }

    /// The month in words, such as "March 2026".
    pub fn name(&self) -> String {
        self.month.strftime("%B %Y").to_string()
    }

    /// The month in digits, such as "2026-03".
    pub fn code(&self) -> String {
        self.month.strftime("%Y-%m").to_string()
    }

    /// Formats a time by the site's wall clock.
    pub fn local(&self, time: Timestamp) -> String {
        let zone = TimeZone::get(&self.time_zone).unwrap_or(TimeZone::UTC);
        time.to_zoned_datetime(zone).strftime("%F %R").to_string()
    }

    pub fn describe_period(&self) -> String {
        let end = if self.is_complete { "" } else { "; the month has not ended" };
        format!("{} to {}, {}{end}", self.local(self.period.start), self.local(self.period.end), self.time_zone)
    }
}

/// The carbon and water that a statement derives from energy and time, by the fixed rates.
#[derive(Clone, Copy, Debug, Default, PartialEq, AddAssign, Sub, Serialize, Deserialize)]
pub struct Impacts {
    /// Market-based carbon. It falls back on the location-based figure where no contract applied.
    pub market_carbon: Grams,
    /// The parts of the location-based and the market-based carbon that rented hardware caused.
    pub rented_carbon: Grams,
    pub rented_market_carbon: Grams,
    /// Embodied carbon and water, which are zero where the rates have no factor.
    pub embodied: Grams,
    pub water: Litres,
}

/// The sum of some entries, or the cost of some unmetered time.
#[derive(Clone, Copy, Debug, Default, PartialEq, AddAssign, Serialize, Deserialize)]
pub struct Subtotal {
    pub amounts: Amounts,
    pub impacts: Impacts,
}

impl Sum for Subtotal {
    fn merge(&mut self, other: &Self) {
        *self += *other;
    }
}

/// The attributes that some requests share. Those that no statement will group by are blank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attributes {
    /// The ledger's identity.
    pub ledger: String,
    pub tenant: String,
    user: Option<String>,
    parents: Vec<String>,
    tags: Vec<(String, String)>,
    model: Option<String>,
    upstream: String,
    operation: String,
    outcome: Outcome,
}

/// Which attributes of requests are kept apart. Keeping few takes less memory.
#[derive(Clone, Copy)]
pub enum Detail<'a> {
    /// The tenant, and what these dimensions need.
    For(&'a [Dimension]),
    All,
}

impl Detail<'_> {
    fn keeps(self, is_needed: impl Fn(&Dimension) -> bool) -> bool {
        match self {
            Self::For(dimensions) => dimensions.iter().any(is_needed),
            Self::All => true,
        }
    }
}

impl Attributes {
    pub fn of(request: &RequestKey<'_>, ledger: &str, detail: Detail<'_>) -> Self {
        let keeps = |dimension: Dimension| detail.keeps(|wanted| *wanted == dimension);
        let text = |dimension, text: &str| if keeps(dimension) { text.to_owned() } else { String::new() };
        let tags = request.tags.iter();
        let tags = tags.filter(|(key, _)| detail.keeps(|wanted| matches!(wanted, Dimension::Tag(name) if name == key)));
        let parents = request.parents.iter().filter(|_| keeps(Dimension::Parent) || keeps(Dimension::Root));
        Self {
            ledger: text(Dimension::Instance, ledger),
            tenant: request.tenant.to_owned(),
            user: request.user.filter(|_| keeps(Dimension::User)).map(str::to_owned),
            parents: parents.map(ToString::to_string).collect(),
            tags: tags.map(|(key, value)| (key.to_string(), value.to_string())).collect(),
            model: request.model.filter(|_| keeps(Dimension::Model)).map(str::to_owned),
            upstream: text(Dimension::Upstream, request.upstream),
            operation: text(Dimension::Operation, request.operation),
            outcome: if keeps(Dimension::Outcome) { request.outcome } else { Outcome::default() },
        }
    }

    pub fn request(&self) -> RequestKey<'_> {
        RequestKey {
            tenant: &self.tenant,
            model: self.model.as_deref(),
            upstream: &self.upstream,
            operation: &self.operation,
            outcome: self.outcome,
            tags: self.tags.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect(),
            user: self.user.as_deref(),
            parents: self.parents.iter().map(String::as_str).collect(),
        }
    }
}

/// The completed requests of one model and operation that have no charge.
#[derive(Clone, Serialize, Deserialize, derive_more::Display)]
#[display("{} ({operation})", model.as_ref().map_or("no model".to_owned(), |model| format!("{model:?}")))]
pub struct Unpriced {
    pub model: Option<String>,
    pub operation: String,
    pub requests: u64,
}

/// What one ledger adds to a month, apart from its requests.
#[derive(Clone, Serialize, Deserialize)]
pub struct LedgerTotals {
    pub identity: String,
    pub instance: String,
    pub version: Version,
    /// The time from its first entry to its last, in any month.
    pub in_service: Range<Timestamp>,
    /// How many entries its sidecar had that were not read.
    pub backlog: u64,
    /// The overhead in each of `Account::ALL`.
    pub accounts: [Subtotal; 4],
    pub unmetered: Subtotal,
    /// The calendar time that it is billed for, and the part of that which a sensor covered.
    pub calendar: Seconds,
    pub measured: Seconds,
    pub uncharged: Vec<Unpriced>,
    /// The rates that applied in the month, in order.
    pub rate_periods: Vec<RatePeriod>,
    /// The number of requests excluded for being in another currency, by currency.
    pub left_out: BTreeMap<String, u64>,
}

/// The quarter hour in which the ledgers' combined demand was highest, and what the utility charges for it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PeakDemand {
    pub began_at: Timestamp,
    pub kilowatts: f64,
    pub cost: Money,
}

/// A month's sums over all ledgers.
#[derive(Serialize, Deserialize)]
pub struct MonthTotals {
    pub basis: Basis,
    pub ledgers: Vec<LedgerTotals>,
    /// The same attributes may come more than once.
    pub requests: Spool<(Attributes, Subtotal)>,
    pub peak: Option<PeakDemand>,
}

impl MonthTotals {
    /// Takes over the sums of the ledgers that only `earlier` has, such as those of nodes that have been archived.
    pub fn keep_absent_ledgers(&mut self, earlier: &Self) -> io::Result<()> {
        let is_absent = |identity: &str| self.ledgers.iter().all(|ledger| ledger.identity != identity);
        let absent: Vec<_> = earlier.ledgers.iter().filter(|ledger| is_absent(&ledger.identity)).cloned().collect();
        let requests = earlier.requests.iter().filter_ok(|(attributes, _)| is_absent(&attributes.ledger));
        requests.process_results(|run| self.requests.append(run))??;
        // The peak is of all of them together, so it cannot be found again.
        self.peak = if absent.is_empty() { self.peak } else { earlier.peak };
        self.ledgers.extend(absent);
        Ok(())
    }

    pub fn rate_periods(&self) -> impl Iterator<Item = &RatePeriod> + Clone {
        self.ledgers.iter().flat_map(|ledger| &ledger.rate_periods)
    }

    pub fn terms(&self) -> impl Iterator<Item = &Terms> + Clone {
        self.rate_periods().map(|rate_period| &rate_period.terms)
    }

    /// Sums one of each ledger's times.
    pub fn seconds(&self, of: impl Fn(&LedgerTotals) -> Seconds) -> Seconds {
        self.ledgers.iter().map(of).sum()
    }

    /// One of each ledger's times, as a part of the calendar time.
    pub fn fraction_of_calendar(&self, of: impl Fn(&LedgerTotals) -> Seconds) -> f64 {
        let calendar = self.seconds(|ledger| ledger.calendar).to_f64();
        if calendar > 0.0 { (self.seconds(of).to_f64() / calendar).clamp(0.0, 1.0) } else { 0.0 }
    }

    pub fn measured_fraction(&self) -> f64 {
        self.fraction_of_calendar(|ledger| ledger.measured)
    }

    /// The requests that have no charge, if the site charges for others. `total` is the sum of all.
    pub fn unpriced(&self, total: &Subtotal) -> Vec<Unpriced> {
        let has_prices = self.basis.has_rate_cards || total.amounts.charge.is_some();
        let all = self.ledgers.iter().flat_map(|ledger| &ledger.uncharged).filter(|_| has_prices);
        let counts = all.fold(BTreeMap::<_, u64>::new(), |mut counts, Unpriced { model, operation, requests }| {
            *counts.entry((model.clone(), operation.clone())).or_default() += requests;
            counts
        });
        counts.into_iter().map(|((model, operation), requests)| Unpriced { model, operation, requests }).collect()
    }

    pub fn left_out(&self) -> BTreeMap<&str, u64> {
        let all = self.ledgers.iter().flat_map(|ledger| &ledger.left_out);
        all.fold(BTreeMap::new(), |mut counts, (currency, requests)| {
            *counts.entry(currency.as_str()).or_default() += requests;
            counts
        })
    }

    pub fn location_factors(&self) -> Vec<Factor> {
        distinct(self.terms().flat_map(|terms| terms.location_factors(self.basis.month.year().unsigned_abs())))
    }

    pub fn contracts(&self) -> Vec<Factor> {
        distinct(self.terms().filter_map(|terms| terms.contract.clone()))
    }

    /// The settings that were defaults at some time in the month.
    pub fn assumed(&self) -> Vec<&str> {
        distinct(self.terms().flat_map(|terms| &terms.assumed).map(String::as_str))
    }

    /// Describes what the energy figures include.
    pub fn boundaries(&self) -> Vec<String> {
        distinct(self.rate_periods().map(|RatePeriod { energy_source, terms, .. }| {
            let how = match energy_source.as_str() {
                "estimate" => "estimated".to_owned(),
                "simulated" => "simulated".to_owned(),
                sensor => format!("measured by {sensor}"),
            };
            let pue = if terms.has_live_pue { "the live PUE".to_owned() } else { format!("a PUE of {}", terms.pue) };
            format!("the devices' energy ({how}), plus {} W for the host, times {pue}", terms.host_watts)
        }))
    }
}

/// Drops repeats, of values that cannot be hashed.
pub fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.fold(Vec::new(), |mut seen, item| {
        if !seen.contains(&item) {
            seen.push(item);
        }
        seen
    })
}
