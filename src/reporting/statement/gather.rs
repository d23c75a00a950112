//! Reads a month out of the ledgers, and reconciles it with the calendar.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use itertools::Itertools;

use super::totals::{Attributes, Basis, Detail, Impacts, LedgerTotals, MonthTotals, PeakDemand, Subtotal, Unpriced};
use crate::ledger::{Amounts, LedgerError, Payer, RateSegment, Summary};
use crate::pricing::{JOULES_PER_KWH, Terms};
use crate::receipt::{Account, Footprint, FootprintFactors, Outcome};
use crate::reporting::groups::Groups;
use crate::reporting::report::Demand;
use crate::reporting::source::Source;
use crate::reporting::spool::Spool;
use crate::units::{Grams, Money, Seconds};

/// Sums the ledgers that had begun by the end of the month.
pub fn gather<'a>(
    sources: impl IntoIterator<Item = &'a Source>,
    basis: &Basis,
    detail: Detail<'_>,
) -> Result<MonthTotals, LedgerError> {
    let mut month =
        MonthReader { basis, detail, ledgers: Vec::new(), requests: Spool::default(), demand: Demand::default() };
    sources.into_iter().try_for_each(|source| month.add_ledger(source))?;
    let peak = month.peak();
    Ok(MonthTotals { basis: basis.clone(), ledgers: month.ledgers, requests: month.requests, peak })
}

/// A month, part of the way through its ledgers.
struct MonthReader<'a> {
    basis: &'a Basis,
    detail: Detail<'a>,
    ledgers: Vec<LedgerTotals>,
    requests: Spool<(Attributes, Subtotal)>,
    demand: Demand,
}

/// The sums of one ledger's entries under one set of fixed rates.
#[derive(Default)]
struct SegmentSums {
    metered: Amounts,
    accounts: [Amounts; 4],
    requests: Groups<Amounts>,
    /// The completed requests that have no charge, by model and operation, and the kinds that a correction has charged.
    uncharged: BTreeMap<(Option<String>, String), u64>,
    charged_later: BTreeSet<(Option<String>, String)>,
}

impl SegmentSums {
    fn add(&mut self, Summary { payer, amounts, .. }: &Summary<'_>, ledger: &str, detail: Detail<'_>) {
        self.metered += *amounts;
        if let Payer::Overhead(account) = payer {
            self.accounts[*account as usize] += *amounts;
        }
        let Some(request) = payer.request() else { return };
        self.requests.add_serialized(&Attributes::of(request, ledger, detail), |sum| *sum += *amounts);
        let kind = || (request.model.map(str::to_owned), request.operation.to_owned());
        match (payer, amounts.charge) {
            // A request that did not complete may go uncharged although its model has a price.
            (Payer::Request(_), None) if request.outcome == Outcome::Completed => {
                *self.uncharged.entry(kind()).or_default() += amounts.requests;
            }
            (Payer::Correction(_), Some(charge)) if charge > Money::default() => _ = self.charged_later.insert(kind()),
            _ => {}
        }
    }
}

impl MonthReader<'_> {
    fn add_ledger(&mut self, source: &Source) -> Result<(), LedgerError> {
        // The version comes first, so that what is written meanwhile counts as a change.
        let (version, period) = (source.version()?, &self.basis.period);
        let Some((first, last)) = source.in_service()?.filter(|(first, _)| *first < period.end) else { return Ok(()) };
        let mut ledger = LedgerTotals {
            identity: source.identity()?,
            instance: source.instance()?,
            version,
            in_service: first..last,
            backlog: source.backlog()?,
            accounts: Default::default(),
            unmetered: Subtotal::default(),
            calendar: Seconds::default(),
            measured: Seconds::default(),
            uncharged: Vec::new(),
            rate_periods: Vec::new(),
            left_out: BTreeMap::new(),
        };
        let time =
            if self.basis.in_service_only { period.start.max(first)..period.end.min(last) } else { period.clone() };
        for mut segment in source.rate_segments(time)? {
            segment.rates.terms.contract = self.basis.contract.clone().or(segment.rates.terms.contract);
            self.add_segment(source, segment, &mut ledger)?;
        }
        self.ledgers.push(ledger);
        Ok(())
    }

    fn add_segment(
        &mut self,
        source: &Source,
        segment: RateSegment,
        ledger: &mut LedgerTotals,
    ) -> Result<(), LedgerError> {
        let is_left_out = |currency: &str| self.basis.currency.as_ref().is_some_and(|own| own != currency);
        let (mut sums, terms) = (SegmentSums::default(), &segment.rates.terms);
        let loads = source.totals(segment.time.clone().into(), |summary| match is_left_out(summary.currency) {
            true => *ledger.left_out.entry(summary.currency.to_owned()).or_default() += summary.amounts.requests,
            false => sums.add(&summary, &ledger.identity, self.detail),
        })?;
        loads.into_iter().for_each(|(quarter, load)| self.demand.add(self.ledgers.len(), quarter, load));
        self.add_requests(sums.requests, terms).map_err(LedgerError::Temporary)?;
        let uncharged = sums.uncharged.into_iter().filter(|(kind, _)| !sums.charged_later.contains(kind));
        ledger.uncharged.extend(uncharged.map(|((model, operation), requests)| Unpriced {
            model,
            operation,
            requests,
        }));

        if is_left_out(&terms.currency) {
            ledger.left_out.entry(terms.currency.clone()).or_default();
        } else {
            let length = Seconds::from_raw(segment.time.end.as_microsecond() - segment.time.start.as_microsecond());
            let (unmetered, remainder) = reconcile(length, sums.metered, terms);
            ledger.calendar += length;
            let measured = source.measured(segment.time.clone())?;
            ledger.measured += measured.min(length - unmetered.usage.seconds).max(Seconds::default());
            ledger.unmetered += subtotal(unmetered, terms);
            if segment.is_recorded {
                sums.accounts[Account::Adjustment as usize] += remainder;
            }
            ledger.rate_periods.push(segment.rates.clone());
        }
        ledger.accounts.iter_mut().zip(sums.accounts).for_each(|(sum, amounts)| *sum += subtotal(amounts, terms));
        Ok(())
    }

    fn add_requests(&mut self, sums: Groups<Amounts>, terms: &Terms) -> io::Result<()> {
        let requests = sums.into_serialized()?.map_ok(|(attributes, amounts)| (attributes, subtotal(amounts, terms)));
        requests.process_results(|run| self.requests.append(run))?
    }

    fn peak(&self) -> Option<PeakDemand> {
        let peak = self.demand.peak()?;
        let costs = peak.kilowatts.iter().filter_map(|(ledger, kilowatts)| {
            let terms = &self.ledgers.get(*ledger)?.rate_periods.last()?.terms;
            let price =
                self.basis.peak_per_kw_month.or(terms.peak_per_kw_month).filter(|_| !terms.hourly().is_all_in());
            Some(Money::from_f64(kilowatts * price?))
        });
        Some(PeakDemand { began_at: peak.began_at, kilowatts: peak.total(), cost: costs.sum() })
    }
}

/// Compares `length` of the hardware's time with what was metered in it. Returns the time that was not metered, and
/// what is then left: rounding, and requests that began before that time.
fn reconcile(length: Seconds, metered: Amounts, terms: &Terms) -> (Amounts, Amounts) {
    let (hourly, mut unmetered, mut remainder) = (terms.hourly(), Amounts::default(), Amounts::default());
    unmetered.usage.seconds = (length - metered.usage.seconds).max(Seconds::default());
    unmetered.price.hardware = hourly.cost_for(unmetered.usage.seconds.to_f64());
    let included = if hourly.is_all_in() { metered.price.electricity } else { Money::default() };
    remainder.usage.seconds = length - metered.usage.seconds - unmetered.usage.seconds;
    remainder.price.hardware =
        hourly.cost_for(length.to_f64()) - metered.price.hardware - included - unmetered.price.hardware;
    (unmetered, remainder)
}

/// Adds to some amounts what follows from them by the fixed rates.
fn subtotal(amounts: Amounts, terms: &Terms) -> Subtotal {
    let Terms { embodied_grams_per_hour, water_litres_per_kwh, .. } = *terms;
    let factors = FootprintFactors { embodied_grams_per_hour, water_litres_per_kwh };
    let Footprint { embodied, water } = Footprint::at(factors, amounts.usage, amounts.price);
    let kwh = amounts.price.facility_energy.to_f64() / JOULES_PER_KWH;
    let contract = terms.contract.as_ref().and_then(|factor| factor.grams_per_kwh);
    let market_carbon = contract.map_or(amounts.price.carbon, |grams| Grams::from_f64(kwh * grams));
    let if_rented = |carbon| if terms.hourly().is_all_in() { carbon } else { Grams::default() };
    let impacts = Impacts {
        market_carbon,
        rented_carbon: if_rented(amounts.price.carbon),
        rented_market_carbon: if_rented(market_carbon),
        embodied: embodied.unwrap_or_default(),
        water: water.unwrap_or_default(),
    };
    Subtotal { amounts, impacts }
}
