//! Statements: a month's cost and carbon divided among tenants, in lines that add up to the whole month's bill.

mod allocate;
mod apportion;
mod closed;
mod column;
mod coverage;
mod document;
mod gather;
mod month;
mod records;
mod settings;
mod tenant;
mod totals;
mod year;

#[cfg(test)]
pub mod tests;

use std::io::{self, Write};

use itertools::Itertools;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

pub use self::allocate::Rule;
use self::allocate::{Lines, tenant_lines};
use self::closed::{Archive, Content, Heading, Revision};
use self::gather::gather;
pub use self::month::Month;
pub use self::settings::Parties;
pub use self::tenant::TenantStatement;
use self::totals::{Basis, Detail, MonthTotals};
pub use self::year::YearStatement;
use crate::ledger::LedgerError;
use crate::pricing::Terms;
use crate::reporting::report::Dimension;
use crate::reporting::source::Source;

#[derive(Debug, thiserror::Error)]
pub enum StatementError {
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    #[error("{0} has not begun")]
    Future(String),
    #[error("{0} has not ended, so it cannot be closed; close the month before with --month last")]
    Unfinished(String),
    #[error("no ledger was in service in {0}{1}")]
    Empty(String, String),
    #[error(
        "{0} has nothing from the tenant {1:?}; `submeter statement` lists its tenants, and --by parent sums a department"
    )]
    NoTenant(String, String),
    #[error("{0} is closed, and was closed {1}; leave that flag out")]
    ClosedOtherwise(String, String),
    #[error("these ledgers closed {0} apart from each other; pass the ledgers of one statement at a time")]
    ClosedApart(String),
    #[error("a closed statement cannot be read or stored: {0}. If the ledger is damaged, restore it from a backup")]
    Damaged(#[from] serde_json::Error),
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
    Html,
}

/// The inputs to a statement.
pub struct StatementOptions<'a> {
    pub sources: &'a [Source],
    pub zone: TimeZone,
    pub month: Month,
    pub now: Timestamp,
    /// What the lines are grouped by.
    pub by: Vec<Dimension>,
    /// How overhead is shared. It defaults to a closed month's rule, or else to `Rule::Time`.
    pub rule: Option<Rule>,
    /// The currency to report in. It defaults to the month's latest.
    pub currency: Option<String>,
    /// Whether to count each ledger's hardware only from its first entry to its last.
    pub in_service_only: bool,
    /// The current settings. Their peak price and contract factor, often known only later, override recorded ones.
    pub settings: &'a Terms,
    /// Whether the current settings have a rate card, which makes requests without a charge worth pointing out.
    pub has_rate_cards: bool,
    pub parties: &'a Parties,
}

impl StatementOptions<'_> {
    /// The basis of a month that is not closed, up to now.
    fn basis(&self, month: Date, currency: Option<String>) -> Basis {
        let [start, end] =
            [month, month.saturating_add(1.month())].map(|day| self.zone.to_timestamp(day.into()).unwrap_or(self.now));
        Basis {
            month,
            time_zone: self.zone.iana_name().unwrap_or("UTC").to_owned(),
            period: start..end.min(self.now),
            is_complete: end <= self.now,
            rule: self.rule.unwrap_or(Rule::Time),
            in_service_only: self.in_service_only,
            peak_per_kw_month: self
                .settings
                .peak_per_kw_month
                .filter(|_| currency.as_ref() == Some(&self.settings.currency)),
            contract: self.settings.contract.clone(),
            has_rate_cards: self.has_rate_cards,
            currency,
        }
    }

    /// The currency that was asked for, or else the last one before `end`.
    fn currency_until(&self, end: Timestamp) -> Result<String, LedgerError> {
        let periods: Vec<_> = self.sources.iter().map(Source::rate_periods).flatten_ok().try_collect()?;
        let periods = periods.into_iter().sorted_by_key(|period| period.since).collect_vec();
        let latest = periods.iter().rfind(|period| period.since < end).or(periods.first());
        Ok(self.currency.clone().or(latest.map(|latest| latest.terms.currency.clone())).unwrap_or_default())
    }

    /// Finds the month's closed statement, and checks that no option asks for it to read otherwise.
    fn closed<'h>(&self, archive: &'h Archive<'_>, basis: &Basis) -> Result<Option<&'h Heading>, StatementError> {
        let found = archive.of_month(basis.month).filter(|closed| closed.basis.currency == basis.currency);
        let Some(closed) = found.at_most_one().map_err(|_| StatementError::ClosedApart(basis.name()))? else {
            return Ok(None);
        };
        let how = if self.rule.is_some_and(|rule| rule != closed.basis.rule) {
            format!("with --allocate {}", closed.basis.rule.name_and_description().0)
        } else if self.in_service_only && !closed.basis.in_service_only {
            "without --in-service".to_owned()
        } else {
            return Ok(Some(closed));
        };
        Err(StatementError::ClosedOtherwise(basis.name(), how))
    }

    /// Reads a month that is not closed, with what has changed in the closed ones before it.
    fn read(&self, archive: &Archive<'_>, mut basis: Basis, detail: Detail<'_>) -> Result<Content, StatementError> {
        // If the site's time zone has changed since a neighbour was closed, the two must still meet.
        let neighbour = |months: i8| archive.of_month(basis.month.saturating_add(months.months())).next_back();
        let start = neighbour(-1).map_or(basis.period.start, |before| before.basis.period.end);
        basis.period = start..neighbour(1).map_or(basis.period.end, |after| after.basis.period.start);
        if basis.period.is_empty() {
            return Err(StatementError::Future(basis.name()));
        }
        let (totals, revisions) = (gather(self.sources, &basis, detail)?, archive.unbilled_revisions(&basis)?);
        if totals.rate_periods().next().is_none() && revisions.is_empty() {
            let qualifier = self.currency.as_ref().map(|code| format!(" with prices in {code}"));
            return Err(StatementError::Empty(basis.name(), qualifier.unwrap_or_default()));
        }
        Ok(Content { parties: self.parties.clone(), totals, revisions })
    }
}

/// A month's sums as they are billed, from which the operator's statement and each tenant's are made.
pub struct BilledMonth {
    /// None until the month is closed.
    heading: Option<Heading>,
    content: Content,
}

impl BilledMonth {
    /// Reads a month as it was closed, or else as it stands.
    pub fn read(options: &StatementOptions<'_>) -> Result<Self, StatementError> {
        let (archive, basis) = (Archive::read(options.sources)?, Self::basis(options)?);
        Ok(match options.closed(&archive, &basis)? {
            Some(closed) => Self { heading: Some(closed.clone()), content: archive.content(closed.id)? },
            None => Self { heading: None, content: options.read(&archive, basis, Detail::For(&options.by))? },
        })
    }

    /// Numbers and freezes a month that has ended, unless that has been done.
    pub fn close(options: &StatementOptions<'_>) -> Result<Self, StatementError> {
        let (archive, basis) = (Archive::read(options.sources)?, Self::basis(options)?);
        if let Some(closed) = options.closed(&archive, &basis)? {
            let content = archive.content(closed.id)?;
            archive.save(closed, &content)?;
            return Ok(Self { heading: Some(closed.clone()), content });
        }
        if !basis.is_complete {
            return Err(StatementError::Unfinished(basis.name()));
        }
        let content = options.read(&archive, basis, Detail::All)?;
        Ok(Self { heading: Some(archive.close(&content, options.now)?), content })
    }

    fn basis(options: &StatementOptions<'_>) -> Result<Basis, LedgerError> {
        let month = options.month.first_day(options.now, &options.zone);
        Ok(options.basis(month, Some(options.currency_until(options.basis(month, None).period.end)?)))
    }

    /// The sums of each earlier month that it corrects, as they are now, and then its own.
    fn months(&self) -> impl Iterator<Item = &MonthTotals> {
        self.content.revisions.iter().map(|revision| &revision.after).chain([&self.content.totals])
    }

    /// How many lines of requests the operator's statement would hold in memory. Each tenant's count apart.
    pub fn count_lines(&self, by: &[Dimension]) -> Result<usize, LedgerError> {
        let count = |totals| tenant_lines(totals, by)?.process_results(|lines| lines.count());
        self.months().map(count).sum::<io::Result<_>>().map_err(LedgerError::Temporary)
    }
}

/// The operator's statement: one month's cost and carbon, by group of requests and overhead account.
pub struct Statement {
    /// None until the month is closed.
    heading: Option<Heading>,
    content: Content,
    by: Vec<Dimension>,
    lines: Lines,
    /// What has changed in each of the content's revisions.
    changes: Vec<Lines>,
}

impl Statement {
    /// Groups a month's requests by the dimensions that it was read with.
    pub fn new(BilledMonth { heading, content }: BilledMonth, by: &[Dimension]) -> Result<Self, LedgerError> {
        let change =
            |Revision { before, after, .. }: &Revision| Ok(Lines::new(after, by)?.since(&Lines::new(before, by)?));
        let changes = content.revisions.iter().map(change).collect::<Result<_, LedgerError>>()?;
        Ok(Self { lines: Lines::new(&content.totals, by)?, changes, by: by.to_vec(), heading, content })
    }

    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Table => self.document().write_text(out),
            Format::Html => self.document().write_html(out),
            Format::Json => self.write_json(out),
            Format::Csv => self.write_csv(out),
        }
    }

    /// The earlier statements whose lines have changed, each with the changes.
    fn corrections(&self) -> Vec<(&Revision, &Lines)> {
        self.content.revisions.iter().zip(&self.changes).filter(|(_, lines)| lines.all().next().is_some()).collect()
    }
}
