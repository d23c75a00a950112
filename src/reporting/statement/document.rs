//! Renders the operator's statement as a document.

use itertools::Itertools;

use super::allocate::{Line, Lines, PEAK_DEMAND, UNMETERED};
use super::column::{Column, money_places};
use super::coverage::{Coverage, Status};
use super::totals::MonthTotals;
use super::{Rule, Statement};
use crate::pricing::JOULES_PER_KWH;
use crate::reporting::document::{Document, Table};
use crate::reporting::output::{cell, percent, rounded};
use crate::reporting::report::Dimension;

/// Names a line of requests. It must not pass for a line of overhead, which is in brackets.
pub fn request_label(line: &Line) -> String {
    line.name().map_or("(none)".to_owned(), |name| if name.starts_with('(') { format!("{name:?}") } else { name })
}

pub fn overhead_label(line: &Line) -> String {
    format!("({})", line.name().unwrap_or_default().replace('_', " "))
}

/// Returns each line with its row and its label, and then the total.
fn labelled(lines: &Lines) -> impl Iterator<Item = (usize, String, &Line)> {
    let others = lines.overhead.iter().chain([&lines.total]).map(|line| (overhead_label(line), line));
    let all = lines.requests.iter().map(|line| (request_label(line), line)).chain(others);
    all.enumerate().map(|(row, (label, line))| (row, label, line))
}

impl Statement {
    pub(super) fn document(&self) -> Document {
        let totals = &self.content.totals;
        let (basis, currency) = (&totals.basis, totals.basis.currency());
        let number = self.heading.as_ref().map(|heading| format!(" {}", heading.number)).unwrap_or_default();
        let mut document = Document::new(format!("Statement{number} for {}", basis.name()));
        let closed = self.heading.as_ref().map(|heading| format!(" Closed at {}.", basis.local(heading.closed_at)));
        let closed = closed.unwrap_or_default();
        document.paragraph(format!("From {}. Amounts are in {currency}.{closed}", basis.describe_period()));
        document.section("Cost", cost_table(&self.lines, &self.by, currency));
        describe_cost(totals, &self.lines, &mut document);

        let corrections = self.corrections();
        for (revision, lines) in &corrections {
            let (number, month) = (revision.number, revision.after.basis.name());
            let heading = format!("Corrections and late entries for statement {number}, {month}");
            document.section(heading, cost_table(lines, &self.by, currency));
        }
        if !corrections.is_empty() {
            let all = || [&self.lines].into_iter().chain(corrections.iter().map(|(_, lines)| *lines));
            let cost = Column::from_money([all().map(|lines| lines.total.direct().cost).sum()].into_iter(), currency);
            let charge = all().filter_map(|lines| lines.total.subtotal.amounts.charge).reduce(|sum, more| sum + more);
            let charge = charge
                .map(|sum| format!(", and the charges {}", Column::from_money([sum].into_iter(), currency).at(0)));
            document.paragraph(format!("With these, the total cost is {}{}.", cost.at(0), charge.unwrap_or_default()));
        }

        let unpriced = totals.unpriced(&self.lines.total.subtotal);
        if !unpriced.is_empty() {
            let rows = unpriced.iter().map(|unpriced| vec![unpriced.to_string(), unpriced.requests.to_string()]);
            document.section("Without a price", Table::new(&["model (operation)", "requests"], rows.collect()));
            document.paragraph(
                "These completed requests have a cost but no charge. Give each model a [rate_card], or add a default one; \
                 work that has no tokens, such as audio, needs per_kwh in it.",
            );
        }
        document.section("Energy and carbon", carbon_table(&self.lines, &self.by, !totals.contracts().is_empty()));
        describe_carbon(totals, &mut document);
        describe_coverage(totals, &mut document);
        document
    }
}

fn describe_cost(totals: &MonthTotals, lines: &Lines, document: &mut Document) {
    if totals.terms().next().is_none() {
        return document.paragraph("No instance was in service in this month.");
    }
    let (rule, description) = lines.rule.name_and_description();
    document.paragraph(format!("Overhead, in brackets, is {description} (rule: {rule})."));
    let price = lines.total.subtotal.amounts.price;
    let bill = Column::from_money([price.hardware, price.electricity].into_iter(), totals.basis.currency());
    document.paragraph(format!("The total is {} of hardware and {} of electricity.", bill.at(0), bill.at(1)));
    let unmetered = totals.fraction_of_calendar(|ledger| ledger.unmetered.amounts.usage.seconds);
    document.paragraph(format!(
        "Energy was measured for {} of the time, and estimated for {}. The other {} is unmetered: it has the hardware's cost, and its energy is unknown.",
        percent(totals.measured_fraction()),
        percent((1.0 - unmetered - totals.measured_fraction()).max(0.0)),
        percent(unmetered)
    ));
    if unmetered > 0.5 && !totals.basis.in_service_only {
        document.paragraph("If the hardware was not yours for all of that time, --in-service leaves it out.");
    }
    if let Some(peak) = &totals.peak {
        let (kilowatts, start) = (rounded(peak.kilowatts), totals.basis.local(peak.began_at));
        document.paragraph(format!("Demand peaked at {kilowatts} kW, in the quarter hour from {start}."));
    }
    if !totals.assumed().is_empty() {
        let names = totals.assumed().join(", ");
        document.paragraph(format!("For some or all of the month these rates were defaults, not settings: {names}."));
    }
    for (currency, requests) in totals.left_out() {
        document.paragraph(format!(
            "The time priced in {currency}, with {requests} requests, is left out; see --currency {currency}."
        ));
    }
}

fn describe_carbon(totals: &MonthTotals, document: &mut Document) {
    for factor in totals.location_factors() {
        document.paragraph(format!("Location-based factor: {factor}."));
    }
    totals.contracts().iter().for_each(|factor| document.paragraph(format!("Market-based factor: {factor}.")));
    if !totals.contracts().is_empty() && totals.terms().any(|terms| terms.contract.is_none()) {
        document.paragraph("Where no contract applied, the market-based figure is the location-based one.");
    }
    if let boundaries @ [_, ..] = &totals.boundaries()[..] {
        let boundaries = boundaries.join("; then ");
        document.paragraph(format!("Boundary: {boundaries}. Making the hardware is not included; --year has it."));
    }
    if totals.terms().any(|terms| terms.hourly().is_all_in()) {
        document.paragraph("Rented hardware is normally reported under scope 3.");
    }
}

fn describe_coverage(totals: &MonthTotals, document: &mut Document) {
    let (instances, local) = (Coverage::of(totals), |time| totals.basis.local(time));
    let rows = instances.iter().map(|one| {
        let hours = format!("{:.2}", one.metered_seconds.to_f64() / 3600.0);
        vec![one.instance.to_owned(), cell(one.since, local), cell(one.until, local), hours, one.status.to_string()]
    });
    document.section("Instances", Table::new(&["instance", "from", "to", "metered hours", "status"], rows.collect()));
    for Coverage { instance, status, last_entry_at, .. } in &instances {
        let last = local(*last_entry_at);
        match status {
            Status::Reporting => {}
            Status::Behind => {
                document.paragraph(format!("{instance:?} is behind: its entries after {last} have not arrived."))
            }
            Status::Stopped => {
                document.paragraph(format!("{instance:?} has stopped reporting: its last entry is from {last}."))
            }
        }
    }
}

fn cost_table(lines: &Lines, by: &[Dimension], currency: &str) -> Table {
    // A month of unmetered time must not round every tenant's own cost to nothing.
    let least_places = money_places(lines.requests.iter().map(|line| line.direct().cost), currency);
    let direct = Column::with_least_places(least_places, lines.all().map(|line| line.direct().cost.to_f64()));
    let overhead = &direct.cells[lines.requests.len()..];
    let moved: Vec<i128> = overhead.iter().map(|units| if lines.rule == Rule::None { 0 } else { -units }).collect();
    let shares = lines.requests.iter().map(|line| line.share.cost.to_f64());
    let mut shares = Column::new(direct.places, shares, Some(-moved.iter().sum::<i128>()));
    shares.cells.extend(moved);
    let charge = Column::from_money(lines.all().map(|line| line.subtotal.amounts.charge.unwrap_or_default()), currency);
    let hours = Column::from_values(lines.all().map(|line| line.subtotal.amounts.usage.seconds.to_f64() / 3600.0));

    let rows = labelled(lines).map(|(row, label, line)| {
        let amounts = line.subtotal.amounts;
        let count = |count: u64| cell((amounts.requests > 0).then_some(count), |count| count.to_string());
        vec![
            label,
            count(amounts.requests),
            count(amounts.output_tokens),
            hours.at(row),
            direct.at(row),
            shares.at(row),
            direct.format(direct.units(row) + shares.units(row)),
            cell(amounts.charge, |_| charge.at(row)),
        ]
    });
    let key = by.iter().join(" / ");
    let header = [&key, "requests", "output tokens", "hours", "direct cost", "overhead", "fully loaded", "charge"];
    Table::with_total(&header, rows.collect())
}

fn carbon_table(lines: &Lines, by: &[Dimension], has_contract: bool) -> Table {
    let column = |value: fn(&Line) -> f64| Column::from_values(lines.all().map(value));
    let columns = [
        ("facility kWh", column(|line| line.direct().facility_energy.to_f64() / JOULES_PER_KWH)),
        ("kgCO2e, location-based", column(|line| line.direct().carbon.to_f64() / 1e3)),
        ("fully loaded", column(|line| line.fully_loaded().carbon.to_f64() / 1e3)),
        ("market-based", column(|line| line.direct().impacts.market_carbon.to_f64() / 1e3)),
        ("fully loaded", column(|line| line.fully_loaded().impacts.market_carbon.to_f64() / 1e3)),
    ];
    let columns = &columns[..if has_contract { 5 } else { 3 }];
    let has_energy = |(row, _, line): &(usize, String, &Line)| {
        *row < lines.requests.len() || !(line.is_named(PEAK_DEMAND) || line.is_named(UNMETERED))
    };
    let rows = labelled(lines)
        .filter(has_energy)
        .map(|(row, label, _)| [label].into_iter().chain(columns.iter().map(|(_, column)| column.at(row))).collect());
    let key = by.iter().join(" / ");
    let header: Vec<&str> = [key.as_str()].into_iter().chain(columns.iter().map(|(name, _)| *name)).collect();
    Table::with_total(&header, rows.collect())
}
