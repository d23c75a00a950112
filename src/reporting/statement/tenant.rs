//! One tenant's statement, fit to send to it. It holds nothing of other tenants, nor the totals that they are part of.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use super::allocate::{Line, allocate};
use super::column::{Column, money_places};
use super::totals::{Basis, MonthTotals};
use super::{BilledMonth, Format, Rule, StatementError};
use crate::ledger::{Amounts, LedgerError};
use crate::pricing::{Currency, JOULES_PER_KWH};
use crate::reporting::document::{Document, Table};
use crate::reporting::output::{Record, rounded, write_csv, write_json};
use crate::reporting::report::Dimension;
use crate::units::{Decimal, Money};

/// What a tenant owes for one model, or the change in that for an earlier month.
#[derive(Clone, Default)]
struct Item {
    model: Option<String>,
    /// The number and the basis of the statement that it corrects, if it does.
    corrects: Option<(u32, Basis)>,
    amounts: Amounts,
    /// Whether `amount` is the charge by a rate card, and not the fully loaded cost.
    is_charge: bool,
    amount: Money,
}

impl Item {
    fn of(line: &Line) -> Self {
        let (amounts, model) = (line.subtotal.amounts, line.key.last().cloned().flatten());
        let amount = amounts.charge.unwrap_or(line.fully_loaded().cost);
        Self { model, corrects: None, amounts, is_charge: amounts.charge.is_some(), amount }
    }

    /// A tenant's items in one month, by model, and the rule by which they bear overhead.
    fn all(totals: &MonthTotals, tenant: &str) -> Result<(BTreeMap<Option<String>, Self>, Rule), LedgerError> {
        let (lines, rule) = allocate(totals, &TenantStatement::BY, |name| name == tenant)?;
        Ok((lines.iter().map(Self::of).map(|item| (item.model.clone(), item)).collect(), rule))
    }

    fn label(&self) -> String {
        let model = self.model.as_deref().unwrap_or("no model");
        let earlier = self
            .corrects
            .as_ref()
            .map(|(number, basis)| format!(": correction of statement {number}, {}", basis.name()));
        format!("{model}{}", earlier.unwrap_or_default())
    }
}

pub struct TenantStatement {
    tenant: String,
    issuer: String,
    recipient: String,
    /// The month's number and the time of its closing, once it is closed.
    closed: Option<(u32, Timestamp)>,
    basis: Basis,
    rule: Rule,
    items: Vec<Item>,
    /// The items' amounts as they are printed.
    rounded: Column,
}

impl TenantStatement {
    /// What the month that it is made from must be read with.
    pub const BY: [Dimension; 2] = [Dimension::Tenant, Dimension::Model];

    /// Picks out the tenant called `name`, or else the only one that differs from it in letter case alone.
    pub fn new(month: &BilledMonth, name: &str) -> Result<Self, StatementError> {
        let (content, totals) = (&month.content, &month.content.totals);
        let names =
            month.months().flat_map(|totals| totals.requests.iter()).map_ok(|(attributes, _)| attributes.tenant);
        let similar = names.filter_ok(|other| other.to_lowercase() == name.to_lowercase());
        let similar: BTreeSet<_> = similar.try_collect().map_err(LedgerError::Temporary)?;
        let tenant = similar.iter().exactly_one().map_or(name, String::as_str);

        let (items, rule) = Item::all(totals, tenant)?;
        let mut items = items.into_values().collect_vec();
        for revision in &content.revisions {
            let (before, _) = Item::all(&revision.before, tenant)?;
            let changes = Item::all(&revision.after, tenant)?.0.into_values().map(|after| {
                let before = before.get(&after.model).cloned().unwrap_or_default();
                let (amounts, amount) = (after.amounts.since(before.amounts), after.amount - before.amount);
                Item { corrects: Some((revision.number, revision.after.basis.clone())), amounts, amount, ..after }
            });
            items.extend(changes.filter(|change| change.amounts.requests > 0 || change.amount != Money::default()));
        }
        if items.is_empty() {
            return Err(StatementError::NoTenant(totals.basis.name(), name.to_owned()));
        }
        let amounts = items.iter().map(|item| item.amount);
        let places = money_places(amounts.clone(), totals.basis.currency());
        Ok(Self {
            tenant: tenant.to_owned(),
            issuer: content.parties.issuer.as_deref().unwrap_or("submeter").trim().to_owned(),
            recipient: content.parties.recipient(tenant).to_owned(),
            closed: month.heading.as_ref().map(|heading| (heading.number, heading.closed_at)),
            basis: totals.basis.clone(),
            rule,
            rounded: Column::new(places, amounts.map(Money::to_f64), None),
            items,
        })
    }

    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Table => self.document().write_text(out),
            Format::Html => self.document().write_html(out),
            Format::Json => self.write_json(out),
            Format::Csv => self.write_csv(out),
        }
    }

    /// The number that no other statement of this issuer has, once the month is closed.
    fn reference(&self) -> Option<String> {
        self.closed.map(|(number, _)| format!("{number}-{}", self.tenant))
    }

    /// The printed total, in the currency's own decimals.
    fn amount_due(&self) -> Column {
        let total = self.rounded.decimal(self.items.len()).to_f64();
        Column::new(Currency::decimal_places(self.basis.currency()), [total].into_iter(), None)
    }

    fn total(&self) -> Item {
        self.items.iter().fold(Item::default(), |mut total, item| {
            total.amounts += item.amounts;
            total.amount += item.amount;
            total
        })
    }

    fn document(&self) -> Document {
        let currency = self.basis.currency();
        let mut document = Document::new(format!("Statement for {}", self.basis.name()));
        let facts = [
            ("From", Some(self.issuer.clone())),
            ("To", Some(self.recipient.clone())),
            ("Number", Some(self.reference().unwrap_or("none: a draft, until the month is closed".to_owned()))),
            ("Issued", self.closed.map(|(_, closed_at)| self.basis.local(closed_at))),
            ("Period", Some(self.basis.describe_period())),
            ("Amount due", Some(format!("{} {currency}", self.amount_due().at(0)))),
        ];
        document.facts(facts.into_iter().filter_map(|(name, text)| Some((name, text?))).collect());

        let total = self.total();
        let labels = self.items.iter().map(|item| (item.label(), item)).chain([("Total".to_owned(), &total)]);
        let rows = labels.enumerate().map(|(row, (label, Item { amounts, .. }))| {
            let counts = [amounts.requests, amounts.input_tokens, amounts.output_tokens].map(|count| count.to_string());
            [&[label][..], &counts, &[self.rounded.at(row)]].concat()
        });
        let header = ["model", "requests", "input tokens", "output tokens", currency];
        document.section("Usage", Table::with_total(&header, rows.collect()));

        let models = |is_charge: bool| {
            let items = self.items.iter().filter(|item| item.is_charge == is_charge);
            items.map(|item| item.model.as_deref().unwrap_or("no model")).sorted().dedup().join(", ")
        };
        if !models(true).is_empty() {
            document.paragraph(format!("At the listed prices: {}.", models(true)));
        }
        if !models(false).is_empty() {
            let overhead = if self.rule == Rule::None { "" } else { ", and a share of idle time and other overhead" };
            document.paragraph(format!(
                "At cost, which is the electricity and the hardware's time that the requests took{overhead}: {}.",
                models(false)
            ));
        }
        let Amounts { price, requests, estimated_energy, .. } = total.amounts;
        let (kwh, kilograms) = (price.facility_energy.to_f64() / JOULES_PER_KWH, price.carbon.to_f64() / 1e3);
        document.paragraph(format!(
            "The requests took {} kWh, and caused {} kgCO2e.",
            rounded(kwh),
            rounded(kilograms)
        ));
        if estimated_energy > 0 {
            document.paragraph(format!(
                "The energy is estimated, not measured, for {estimated_energy} of {requests} requests."
            ));
        }
        document
    }

    /// Makes the record of an item, or of the total if `row` is past the last.
    fn record<'a>(&self, row: usize, item: &'a Item) -> Record<'a> {
        let (mut record, amounts) = (Record::default(), item.amounts);
        let priced_by = if item.is_charge { "rate_card" } else { "cost" };
        record.text("model", item.model.as_deref());
        record.count("corrects_statement", item.corrects.as_ref().map(|(number, _)| u64::from(*number)));
        record.count("requests", amounts.requests);
        record.count("input_tokens", amounts.input_tokens);
        record.count("cached_tokens", amounts.cached_tokens);
        record.count("output_tokens", amounts.output_tokens);
        record.number("facility_energy_joules", amounts.price.facility_energy.decimal());
        record.number("carbon_g_co2eq", amounts.price.carbon.decimal());
        record.text("priced_by", (row < self.items.len()).then_some(priced_by));
        record.number("exact_amount", item.amount.decimal());
        record.number("amount", self.rounded.decimal(row));
        record
    }

    fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct Json<'a> {
            issuer: &'a str,
            recipient: &'a str,
            tenant: &'a str,
            number: Option<u32>,
            reference: Option<String>,
            closed_at: Option<Timestamp>,
            month: String,
            time_zone: &'a str,
            since: Timestamp,
            until: Timestamp,
            currency: &'a str,
            lines: Vec<Record<'a>>,
            total: Record<'a>,
            amount_due: Decimal,
        }
        let total = self.total();
        let json = Json {
            issuer: &self.issuer,
            recipient: &self.recipient,
            tenant: &self.tenant,
            number: self.closed.map(|(number, _)| number),
            reference: self.reference(),
            closed_at: self.closed.map(|(_, closed_at)| closed_at),
            month: self.basis.code(),
            time_zone: &self.basis.time_zone,
            since: self.basis.period.start,
            until: self.basis.period.end,
            currency: self.basis.currency(),
            lines: self.items.iter().enumerate().map(|(row, item)| self.record(row, item)).collect(),
            total: self.record(self.items.len(), &total),
            amount_due: self.amount_due().decimal(0),
        };
        write_json(out, &json)
    }

    fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let (total, reference, month) = (self.total(), self.reference(), self.basis.code());
        let row = |(index, item)| {
            let mut record = Record::default();
            record.text("kind", Some(if index < self.items.len() { "line" } else { "total" }));
            record.0.extend(self.record(index, item).0);
            record.text("currency", Some(self.basis.currency()));
            record.text("tenant", Some(&self.tenant));
            record.text("month", Some(&month));
            record.text("reference", reference.as_deref());
            record.text("issuer", Some(&self.issuer));
            record.text("recipient", Some(&self.recipient));
            record
        };
        write_csv(out, &row((self.items.len(), &total)), self.items.iter().chain([&total]).enumerate().map(row))
    }
}
