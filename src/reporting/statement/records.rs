//! Writes the operator's statement as JSON or CSV, exact to a billionth like the receipts.

use std::collections::BTreeMap;
use std::io::{self, Write};

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::Statement;
use super::allocate::{Line, Lines, UNMETERED};
use super::coverage::Coverage;
use super::totals::Unpriced;
use crate::pricing::Factor;
use crate::reporting::output::{Record, write_csv, write_json};
use crate::units::Decimal;

#[derive(Serialize)]
struct Carbon {
    boundaries: Vec<String>,
    location_based: Vec<Factor>,
    market_based: Vec<Factor>,
}

#[derive(Serialize)]
struct LineRecords<'a> {
    tenants: Vec<Record<'a>>,
    overhead: Vec<Record<'a>>,
    total: Record<'a>,
}

/// The changes to one closed statement.
#[derive(Serialize)]
struct Corrections<'a> {
    statement: u32,
    month: String,
    #[serde(flatten)]
    lines: LineRecords<'a>,
}

#[derive(Serialize)]
struct Json<'a> {
    month: String,
    number: Option<u32>,
    closed_at: Option<Timestamp>,
    time_zone: &'a str,
    since: Timestamp,
    until: Timestamp,
    is_complete: bool,
    currency: &'a str,
    allocation: &'a str,
    #[serde(flatten)]
    lines: LineRecords<'a>,
    corrections: Vec<Corrections<'a>>,
    total_with_corrections: Record<'a>,
    instances: Vec<Coverage<'a>>,
    calendar_seconds: Decimal,
    measured_fraction: Decimal,
    peak_demand_kw: Option<Decimal>,
    peak_demand_at: Option<Timestamp>,
    carbon: Carbon,
    assumed: Vec<&'a str>,
    requests_in_other_currencies: BTreeMap<&'a str, u64>,
    unpriced: Vec<Unpriced>,
}

/// What a line is. The requests' lines are `tenant` whatever they are grouped by.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum Kind {
    Tenant,
    Overhead,
    Total,
    Correction,
    OverheadCorrection,
    TotalWithCorrections,
}

impl Statement {
    pub(super) fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let (totals, corrections) = (&self.content.totals, self.corrections());
        let (basis, total) = (&totals.basis, self.total_with(corrections.iter().map(|(_, lines)| *lines)));
        let corrections = corrections.iter().map(|(revision, lines)| Corrections {
            statement: revision.number,
            month: revision.after.basis.code(),
            lines: self.line_records(lines, [Kind::Correction, Kind::OverheadCorrection]),
        });
        let (location_based, market_based) = (totals.location_factors(), totals.contracts());
        let json = Json {
            month: basis.code(),
            number: self.heading.as_ref().map(|heading| heading.number),
            closed_at: self.heading.as_ref().map(|heading| heading.closed_at),
            time_zone: &basis.time_zone,
            since: basis.period.start,
            until: basis.period.end,
            is_complete: basis.is_complete,
            currency: basis.currency(),
            allocation: self.lines.rule.name_and_description().0,
            lines: self.line_records(&self.lines, [Kind::Tenant, Kind::Overhead]),
            corrections: corrections.collect(),
            total_with_corrections: self.record(Kind::TotalWithCorrections, &total),
            instances: Coverage::of(totals),
            calendar_seconds: totals.seconds(|ledger| ledger.calendar).decimal(),
            measured_fraction: Decimal::from_f64(totals.measured_fraction()),
            peak_demand_kw: totals.peak.map(|peak| Decimal::from_f64(peak.kilowatts)),
            peak_demand_at: totals.peak.map(|peak| peak.began_at),
            carbon: Carbon { boundaries: totals.boundaries(), location_based, market_based },
            assumed: totals.assumed(),
            requests_in_other_currencies: totals.left_out(),
            unpriced: totals.unpriced(&self.lines.total.subtotal),
        };
        write_json(out, &json)
    }

    fn line_records<'a>(&self, lines: &'a Lines, [requests, overhead]: [Kind; 2]) -> LineRecords<'a> {
        let record = |kind, line| {
            let mut record = self.record(kind, line);
            self.add_key(&mut record, kind, line);
            record
        };
        LineRecords {
            tenants: lines.requests.iter().map(|line| record(requests, line)).collect(),
            overhead: lines.overhead.iter().map(|line| self.record(overhead, line)).collect(),
            total: self.record(Kind::Total, &lines.total),
        }
    }

    fn total_with<'a>(&'a self, corrections: impl Iterator<Item = &'a Lines>) -> Line {
        Line::sum("total", corrections.chain([&self.lines]).map(|lines| &lines.total))
    }

    /// Writes one row for each line item. Statement-wide values repeat on every row, so the file stays one table.
    pub(super) fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let (totals, corrections) = (&self.content.totals, self.corrections());
        let instances = Coverage::of(totals).iter().map(|one| format!("{} ({})", one.instance, one.status)).join("; ");
        let common = [
            ("month", totals.basis.code()),
            ("currency", totals.basis.currency().to_owned()),
            ("allocation", self.lines.rule.name_and_description().0.to_owned()),
            ("measured_fraction", Decimal::from_f64(totals.measured_fraction()).to_string()),
            ("location_based_factors", totals.location_factors().iter().join("; ")),
            ("market_based_factors", totals.contracts().iter().join("; ")),
            ("boundaries", totals.boundaries().join("; ")),
            ("unpriced", totals.unpriced(&self.lines.total.subtotal).iter().join("; ")),
            ("instances", instances),
        ];
        let row = |kind, line, corrects: Option<u32>| {
            let mut record = self.record(kind, line);
            common.iter().for_each(|(name, text)| record.text(name, Some(text)));
            record.count("number", self.heading.as_ref().map(|heading| heading.number.into()));
            record.count("corrects_statement", corrects.map(u64::from));
            self.add_key(&mut record, kind, line);
            record
        };
        let total = self.total_with(corrections.iter().map(|(_, lines)| *lines));
        let requests = self.lines.requests.iter().map(|line| row(Kind::Tenant, line, None));
        let overhead = self.lines.overhead.iter().map(|line| row(Kind::Overhead, line, None));
        let changes = corrections.iter().flat_map(|(revision, lines)| {
            let requests = lines.requests.iter().map(|line| (Kind::Correction, line));
            let all = requests.chain(lines.overhead.iter().map(|line| (Kind::OverheadCorrection, line)));
            all.map(|(kind, line)| row(kind, line, Some(revision.number)))
        });
        let last = (!corrections.is_empty()).then(|| row(Kind::TotalWithCorrections, &total, None));
        let rows =
            requests.chain(overhead).chain([row(Kind::Total, &self.lines.total, None)]).chain(changes).chain(last);
        write_csv(out, &row(Kind::Total, &self.lines.total, None), rows)
    }

    /// Adds a field for each dimension, which only the requests' lines have values for.
    fn add_key<'a>(&self, record: &mut Record<'a>, kind: Kind, line: &'a Line) {
        let is_requests = matches!(kind, Kind::Tenant | Kind::Correction);
        for (index, dimension) in self.by.iter().enumerate() {
            record.text(dimension, line.key.get(index).filter(|_| is_requests).and_then(Option::as_deref));
        }
    }

    fn record<'a>(&self, kind: Kind, line: &'a Line) -> Record<'a> {
        let (mut record, amounts, loaded) = (Record::default(), line.subtotal.amounts, line.fully_loaded());
        // The energy of unmetered time is unknown.
        let is_unmetered = matches!(kind, Kind::Overhead | Kind::OverheadCorrection) && line.is_named(UNMETERED);
        let known = |value: Decimal| (!is_unmetered).then_some(value);
        let has_contract = self.content.totals.terms().any(|terms| terms.contract.is_some());
        let market = |value: Decimal| known(value).filter(|_| has_contract);
        record.text("kind", Some(kind.into()));
        record.text("name", line.key.first().and_then(Option::as_deref));
        record.count("requests", amounts.requests);
        record.count("input_tokens", amounts.input_tokens);
        record.count("output_tokens", amounts.output_tokens);
        record.number("seconds", amounts.usage.seconds.decimal());
        record.number("energy_joules", known(amounts.usage.joules.decimal()));
        record.number("facility_energy_joules", known(amounts.price.facility_energy.decimal()));
        record.number("electricity_cost", known(amounts.price.electricity.decimal()));
        record.number("hardware_cost", amounts.price.hardware.decimal());
        record.number("direct_cost", amounts.price.cost().decimal());
        record.number("overhead_cost", line.share.cost.decimal());
        record.number("fully_loaded_cost", loaded.cost.decimal());
        record.number("charge", amounts.charge.map(|charge| charge.decimal()));
        record.number("carbon_g_co2eq", known(amounts.price.carbon.decimal()));
        record.number("fully_loaded_carbon_g_co2eq", known(loaded.carbon.decimal()));
        record.number("market_carbon_g_co2eq", market(line.subtotal.impacts.market_carbon.decimal()));
        record.number("fully_loaded_market_carbon_g_co2eq", market(loaded.impacts.market_carbon.decimal()));
        record
    }
}
