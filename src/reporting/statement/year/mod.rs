//! A year's energy, water and carbon, by month and tenant, with the overhead shared out.

mod document;
mod factors;
mod figures;
mod records;

use std::io::{self, Write};

use itertools::Itertools;
use jiff::civil::Date;

use self::factors::Factors;
use self::figures::Known;
use super::allocate::{Line, Lines, merge};
use super::gather::gather;
use super::totals::Detail;
use super::{Format, Rule, StatementError, StatementOptions};
use crate::reporting::report::Dimension;

/// The lines of a month, or of the whole year.
struct Period {
    /// Such as "2026-03" or "2026".
    name: String,
    requests: Vec<Line>,
    /// The overhead that no rule has shared out.
    unallocated: Line,
    total: Line,
    known: Known,
}

pub struct YearStatement {
    by: Vec<Dimension>,
    rule: Rule,
    time_zone: String,
    is_complete: bool,
    months: Vec<Period>,
    year: Period,
    factors: Factors,
}

impl YearStatement {
    /// Reads each month of `year` as it stands, with all corrections and in whatever currency it was priced.
    pub fn build(options: &StatementOptions<'_>, year: i16) -> Result<Self, StatementError> {
        let bases = (1..=12).filter_map(|month| Date::new(year, month, 1).ok()).map(|day| options.basis(day, None));
        let (bases, mut months, mut factors) = (bases.collect_vec(), Vec::new(), Factors::default());
        for basis in bases.iter().filter(|basis| !basis.period.is_empty()) {
            let totals = gather(options.sources, basis, Detail::For(&options.by))?;
            if totals.terms().next().is_none() {
                continue;
            }
            factors.add(&totals);
            let known = Known::of(&totals);
            let Lines { requests, overhead, total, .. } = Lines::new(&totals, &options.by)?;
            months.push(Period {
                name: basis.code(),
                requests,
                unallocated: Line::sum("overhead", &overhead),
                total,
                known,
            });
        }
        let known = months.iter().map(|month| month.known).reduce(Known::and);
        let (known, december) =
            known.zip(bases.last()).ok_or(StatementError::Empty(year.to_string(), String::new()))?;
        let year = Period {
            name: year.to_string(),
            requests: merge(months.iter().flat_map(|month| &month.requests)),
            unallocated: Line::sum("overhead", months.iter().map(|month| &month.unallocated)),
            total: Line::sum("total", months.iter().map(|month| &month.total)),
            known,
        };
        let (rule, time_zone, is_complete) = (december.rule, december.time_zone.clone(), december.is_complete);
        Ok(Self { by: options.by.clone(), rule, time_zone, is_complete, months, year, factors })
    }

    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Table => self.document().write_text(out),
            Format::Html => self.document().write_html(out),
            Format::Json => self.write_json(out),
            Format::Csv => self.write_csv(out),
        }
    }
}
