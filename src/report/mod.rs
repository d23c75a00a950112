//! Sums of a ledger's receipts and overhead.

mod group;
mod period;
mod render;

use std::collections::BTreeMap;

use jiff::tz::TimeZone;

pub use self::group::Dimension;
pub use self::period::Moment;
pub use self::render::{Format, rounded, table};
use crate::ledger::{Account, Filter, LedgerError, Reader};
use crate::receipt::{Price, Receipt};
use crate::units::{Money, Seconds, Usage};

#[derive(Clone, Debug, Default)]
struct Sums {
    requests: u64,
    /// Requests whose tokens, or whose energy, are an estimate.
    estimated_tokens: u64,
    estimated_energy: u64,
    input_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    usage: Usage,
    price: Price,
    /// Money in different currencies cannot be added up.
    cost: BTreeMap<String, Money>,
}

impl Sums {
    fn add(&mut self, usage: Usage, price: Price, currency: &str) {
        self.usage += usage;
        self.price += price;
        *self.cost.entry(currency.to_owned()).or_default() += price.cost();
    }

    fn add_receipt(&mut self, receipt: &Receipt) {
        self.requests += 1;
        self.estimated_tokens += u64::from(receipt.tokens.source() == Some("estimate"));
        self.estimated_energy += u64::from(receipt.energy_source == "estimate");
        self.input_tokens = self.input_tokens.saturating_add(receipt.tokens.input.unwrap_or(0));
        self.cached_tokens = self.cached_tokens.saturating_add(receipt.tokens.cached.unwrap_or(0));
        self.output_tokens = self.output_tokens.saturating_add(receipt.tokens.output.unwrap_or(0));
        self.add(receipt.usage, receipt.price, &receipt.rates.currency);
    }

    /// None if there are several currencies, or nothing was priced.
    fn one_cost(&self) -> Option<(&str, Money)> {
        self.cost.first_key_value().filter(|_| self.cost.len() == 1).map(|(currency, cost)| (currency.as_str(), *cost))
    }
}

pub struct Report {
    by: Vec<Dimension>,
    /// By the value of each dimension, and then by currency.
    rows: BTreeMap<(Vec<Option<String>>, String), Sums>,
    requests: Sums,
    overhead: [(Account, Sums); 4],
    /// Requests and overhead together.
    metered: Sums,
    unmeasured: Seconds,
}

impl Report {
    pub fn read(reader: &Reader, filter: Filter, by: Vec<Dimension>, zone: &TimeZone) -> Result<Self, LedgerError> {
        let mut report = Self {
            by,
            rows: BTreeMap::new(),
            requests: Sums::default(),
            overhead: Account::ALL.map(|account| (account, Sums::default())),
            metered: Sums::default(),
            unmeasured: Seconds::default(),
        };
        reader.freeze()?;
        reader.receipts(filter, |receipt| {
            let key = report.by.iter().map(|dimension| dimension.of(&receipt, zone)).collect();
            let row = report.rows.entry((key, receipt.rates.currency.clone())).or_default();
            [row, &mut report.requests, &mut report.metered].into_iter().for_each(|sums| sums.add_receipt(&receipt));
            Ok::<_, LedgerError>(())
        })?;
        reader.postings(filter, |posting| {
            let account =
                report.overhead.iter_mut().filter(|(account, _)| *account == posting.account).map(|(_, sums)| sums);
            account
                .chain([&mut report.metered])
                .for_each(|sums| sums.add(posting.usage, posting.price, &posting.rates.currency));
            report.unmeasured += posting.unmeasured;
        })?;
        Ok(report)
    }
}
