//! A statement's line items, and the rules that allocate overhead to tenants.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;

use derive_more::{AddAssign, Sub};
use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};

use super::apportion::apportion;
use super::totals::{Impacts, LedgerTotals, MonthTotals, Subtotal};
use crate::ledger::{Amounts, LedgerError};
use crate::receipt::Account;
use crate::reporting::groups::Groups;
use crate::reporting::report::{Dimension, Key};
use crate::units::{Grams, Joules, Litres, Money};

pub const UNMETERED: &str = "unmetered";
pub const PEAK_DEMAND: &str = "peak_demand";

/// What each tenant's share of the overhead is in proportion to.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rule {
    /// Its busy seconds
    Time,
    /// Its direct cost
    Cost,
    /// Its joules
    Energy,
    /// Its input and output tokens
    Tokens,
    /// The same for each tenant that made a request
    Equal,
    /// No share: the operator keeps the overhead
    None,
}

impl Rule {
    fn weight(self, amounts: &Amounts) -> f64 {
        match self {
            Self::Time => amounts.usage.seconds.to_f64(),
            Self::Cost => amounts.price.cost().to_f64(),
            Self::Energy => amounts.usage.joules.to_f64(),
            Self::Tokens => amounts.input_tokens as f64 + amounts.output_tokens as f64,
            Self::Equal => 1.0,
            Self::None => 0.0,
        }
    }

    pub(super) fn name_and_description(self) -> (&'static str, &'static str) {
        match self {
            Self::Time => ("time", "shared in proportion to each tenant's busy time"),
            Self::Cost => ("cost", "shared in proportion to each tenant's direct cost"),
            Self::Energy => ("energy", "shared in proportion to each tenant's energy"),
            Self::Tokens => ("tokens", "shared in proportion to each tenant's tokens"),
            Self::Equal => ("equal", "shared equally among the tenants"),
            Self::None => ("none", "not shared"),
        }
    }
}

/// The amounts of which overhead is shared out.
#[derive(Clone, Copy, Debug, Default, PartialEq, AddAssign, Sub)]
pub struct Share {
    pub cost: Money,
    pub facility_energy: Joules,
    pub carbon: Grams,
    pub impacts: Impacts,
}

impl Share {
    /// Splits each amount exactly, in proportion to `weights`, and returns the parts at `places` among them.
    ///
    /// Returns None if no weight is positive.
    fn split(self, weights: &[f64], places: impl Iterator<Item = usize> + Clone) -> Option<Vec<Self>> {
        let parts = |total| apportion(total, weights).map(|all| places.clone().map(|place| all[place]).collect_vec());
        let Impacts { market_carbon, rented_carbon, rented_market_carbon, embodied, water } = self.impacts;
        let grams = [self.carbon, market_carbon, rented_carbon, rented_market_carbon, embodied].map(Grams::units);
        let [cost, energy, water] = [self.cost.units(), self.facility_energy.units(), water.units()].map(parts);
        let grams: Vec<_> = grams.into_iter().map(parts).collect::<Option<_>>()?;
        let shares = izip!(0.., cost?, energy?, water?).map(|(index, cost, energy, water): (usize, _, _, _)| {
            let [carbon, market_carbon, rented_carbon, rented_market_carbon, embodied] =
                std::array::from_fn(|kind| Grams::from_units(grams[kind][index]));
            let water = Litres::from_units(water);
            let impacts = Impacts { market_carbon, rented_carbon, rented_market_carbon, embodied, water };
            Self { cost: Money::from_units(cost), facility_energy: Joules::from_units(energy), carbon, impacts }
        });
        Some(shares.collect())
    }
}

/// One line item of a statement: a group of requests, an overhead account or the total.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Line {
    /// The value of each dimension, or the one name of an account or of the total.
    pub key: Key,
    pub subtotal: Subtotal,
    /// The overhead allocated to this line. It is negative for a line that is itself overhead.
    pub share: Share,
}

impl Line {
    pub fn sum<'a>(name: &str, lines: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self { key: vec![Some(name.to_owned())], ..Self::default() };
        lines.into_iter().for_each(|line| sum.add(line));
        sum
    }

    pub fn add(&mut self, other: &Self) {
        self.subtotal += other.subtotal;
        self.share += other.share;
    }

    /// Its key as one text, or None if no dimension has a value.
    pub fn name(&self) -> Option<String> {
        let values = || self.key.iter().map(|value| value.as_deref().unwrap_or("-")).join(" / ");
        self.key.iter().any(Option::is_some).then(values)
    }

    pub fn is_named(&self, name: &str) -> bool {
        matches!(&self.key[..], [Some(own)] if own == name)
    }

    pub fn direct(&self) -> Share {
        let Subtotal { amounts: Amounts { price, .. }, impacts } = self.subtotal;
        Share { cost: price.cost(), facility_energy: price.facility_energy, carbon: price.carbon, impacts }
    }

    pub fn fully_loaded(&self) -> Share {
        let mut sum = self.direct();
        sum += self.share;
        sum
    }

    fn since(&self, earlier: &Self) -> Self {
        let (own, other) = (self.subtotal, earlier.subtotal);
        let subtotal = Subtotal { amounts: own.amounts.since(other.amounts), impacts: own.impacts - other.impacts };
        Self { key: self.key.clone(), subtotal, share: self.share - earlier.share }
    }

    /// Whether it has no request, money or carbon.
    fn is_blank(&self) -> bool {
        let amounts = self.subtotal.amounts;
        (amounts.requests, amounts.charge.unwrap_or_default()) == (0, Money::default())
            && [self.direct(), self.share] == [Share::default(); 2]
    }
}

/// A month's line items, with its overhead allocated.
pub struct Lines {
    /// The requests' lines, in order of their keys.
    pub requests: Vec<Line>,
    pub overhead: Vec<Line>,
    pub total: Line,
    /// The rule that was applied, which is `Rule::None` if no tenant has any weight.
    pub rule: Rule,
}

impl Lines {
    /// Groups a month's requests. Overhead goes to tenants first, so a tenant bears the same however it is grouped.
    pub fn new(totals: &MonthTotals, by: &[Dimension]) -> Result<Self, LedgerError> {
        let (tenants, rule) = allocate(totals, by, |_| true)?;
        let (requests, mut overhead) = (merge(tenants.iter()), overhead_lines(totals));
        if rule != Rule::None {
            overhead.iter_mut().for_each(|line| line.share = Share::default() - line.direct());
        }
        Ok(Self { total: Line::sum("total", requests.iter().chain(&overhead)), requests, overhead, rule })
    }

    /// The lines that take `earlier` to these, without those that change nothing.
    pub fn since(&self, earlier: &Self) -> Self {
        let changes = |now: &[Line], then: &[Line]| {
            let then: HashMap<_, _> = then.iter().map(|line| (&line.key, line)).collect();
            let keys: HashSet<_> = now.iter().map(|line| &line.key).collect();
            let changed = now.iter().map(|line| then.get(&line.key).map_or(line.clone(), |old| line.since(old)));
            let gone = then.values().filter(|old| !keys.contains(&old.key)).sorted_by_key(|old| &old.key);
            let gone = gone.map(|old| Line { key: old.key.clone(), ..Line::default() }.since(old));
            changed.chain(gone).filter(|line| !line.is_blank()).collect::<Vec<_>>()
        };
        let (requests, overhead) =
            (changes(&self.requests, &earlier.requests), changes(&self.overhead, &earlier.overhead));
        Self { total: Line::sum("total", requests.iter().chain(&overhead)), requests, overhead, rule: self.rule }
    }

    /// The requests' lines and then the overhead's.
    pub fn all(&self) -> impl Iterator<Item = &Line> + Clone {
        self.requests.iter().chain(&self.overhead)
    }
}

/// Adds up the lines that have the same key, and sorts them by it.
pub fn merge<'a>(lines: impl Iterator<Item = &'a Line>) -> Vec<Line> {
    let mut merged: BTreeMap<&Key, Line> = BTreeMap::new();
    for line in lines {
        merged.entry(&line.key).or_insert_with(|| Line { key: line.key.clone(), ..Line::default() }).add(line);
    }
    merged.into_values().collect()
}

fn overhead_lines(totals: &MonthTotals) -> Vec<Line> {
    let line = |name: &str, of: &dyn Fn(&LedgerTotals) -> Subtotal| {
        let mut line = Line::sum(name, []);
        totals.ledgers.iter().for_each(|ledger| line.subtotal += of(ledger));
        line
    };
    let mut peak_demand = Line::sum(PEAK_DEMAND, []);
    peak_demand.subtotal.amounts.price.electricity = totals.peak.map(|peak| peak.cost).unwrap_or_default();
    let accounts = Account::ALL.map(|account| line(account.name(), &|ledger| ledger.accounts[account as usize]));
    accounts.into_iter().chain([peak_demand, line(UNMETERED, &|ledger| ledger.unmetered)]).collect()
}

/// Each tenant's lines, with its name, in the order of the names and then of the keys. They have no overhead yet.
pub fn tenant_lines(
    totals: &MonthTotals,
    by: &[Dimension],
) -> io::Result<impl Iterator<Item = io::Result<(String, Line)>> + use<>> {
    let instances: HashMap<_, _> = totals.ledgers.iter().map(|ledger| (&ledger.identity, &*ledger.instance)).collect();
    let mut sums = Groups::<Subtotal>::default();
    for group in totals.requests.iter() {
        let (attributes, subtotal) = group?;
        let (request, instance) =
            (attributes.request(), instances.get(&attributes.ledger).copied().unwrap_or_default());
        let key = by.iter().map(|dimension| dimension.of_request(&request, instance));
        sums.add([Some(request.tenant)].into_iter().chain(key), |sum| *sum += subtotal);
    }
    Ok(sums.sorted()?.map_ok(|(mut key, subtotal)| {
        (key.remove(0).unwrap_or_default(), Line { key, subtotal, share: Share::default() })
    }))
}

/// Allocates the overhead to all tenants, and each tenant's share to its lines.
///
/// Returns the lines of the tenants that are wanted, and the rule that was applied. Of the others it keeps only a
/// weight, so one tenant's statement takes little memory among any number.
pub fn allocate(
    totals: &MonthTotals,
    by: &[Dimension],
    is_wanted: impl Fn(&str) -> bool,
) -> Result<(Vec<Line>, Rule), LedgerError> {
    let (rule, mut weights, mut wanted) = (totals.basis.rule, Vec::new(), Vec::new());
    let weight = |rule: Rule, line: &Line| rule.weight(&line.subtotal.amounts);
    let read = tenant_lines(totals, by).and_then(|all| {
        all.process_results(|all| {
            for (tenant, own) in &all.chunk_by(|(tenant, _)| tenant.clone()) {
                let lines = own.map(|(_, line)| line).collect::<Box<[_]>>();
                weights.push(weight(rule, &Line::sum("", &lines)));
                wanted.extend(is_wanted(&tenant).then_some((weights.len() - 1, lines)));
            }
        })
    });
    read.map_err(LedgerError::Temporary)?;

    let shares =
        Line::sum("", &overhead_lines(totals)).direct().split(&weights, wanted.iter().map(|(place, _)| *place));
    for ((_, lines), share) in wanted.iter_mut().zip(shares.iter().flatten()) {
        let split = |rule| share.split(&lines.iter().map(|line| weight(rule, line)).collect_vec(), 0..lines.len());
        let parts = split(if rule == Rule::Equal { Rule::Time } else { rule }).or_else(|| split(Rule::Equal));
        lines.iter_mut().zip(parts.unwrap_or_default()).for_each(|(line, part)| line.share = part);
    }
    Ok((wanted.into_iter().flat_map(|(_, lines)| lines).collect(), shares.map_or(Rule::None, |_| rule)))
}
