//! A period's totals, with its largest tenants and models.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use itertools::Itertools;
use serde::Serialize;

use super::{Dimension, Report, Scope, Sums};
use crate::ledger::{Filter, LedgerError};
use crate::reporting::groups::{Groups, Sum};
use crate::reporting::output::Record;

/// How many rows each breakdown keeps.
const MAX_ROWS: usize = 50;

#[derive(Serialize)]
pub(super) struct Breakdown<'a> {
    rows: Vec<Record<'a>>,
    rows_left_out: usize,
}

#[derive(Serialize)]
struct Json<'a> {
    totals: Record<'a>,
    by: BTreeMap<String, Breakdown<'a>>,
}

/// The names that used the most energy, in that order.
pub(super) struct Largest {
    rows: Vec<(Option<String>, Sums)>,
    left_out: usize,
}

impl Largest {
    pub fn of(by_name: Groups<Sums>, limit: usize) -> io::Result<Self> {
        let mut count = 0;
        let rows = by_name.sorted()?.process_results(|groups| {
            let named = groups.inspect(|_| count += 1).map(|(mut key, sums)| (key.pop().flatten(), sums));
            let rank = |(name, sums): &(Option<String>, Sums)| (Reverse(sums.amounts.usage.joules), name.clone());
            named.k_smallest_by_key(limit, rank).collect_vec()
        })?;
        Ok(Self { left_out: count - rows.len(), rows })
    }

    pub fn json(&self, report: &Report) -> Breakdown<'_> {
        let records = self.rows.iter().map(|(name, sums)| {
            let mut record = Record::default();
            record.text("name", name.as_deref());
            report.add_fields(&mut record, sums, sums.currency());
            record
        });
        Breakdown { rows: records.collect(), rows_left_out: self.left_out }
    }
}

pub fn write_overview(scope: &Scope, filter: &Filter, out: &mut dyn Write) -> Result<(), LedgerError> {
    let by = [Dimension::Tenant, Dimension::Model];
    let (mut report, rows) = Report::scan(scope, by.to_vec(), |request| filter.matches(request), |_, _, _| {})?;
    let mut groups = <[Groups<Sums>; 2]>::default();
    report.drain(rows, |_, key, sums| {
        groups.iter_mut().zip(&key).for_each(|(groups, name)| groups.add([name.as_deref()], |sum| sum.merge(&sums)));
        Ok(())
    })?;
    let largest = groups.into_iter().map(|groups| Largest::of(groups, MAX_ROWS));
    let largest: Vec<_> = largest.try_collect().map_err(LedgerError::Temporary)?;
    let by = by.iter().zip(&largest).map(|(dimension, largest)| (dimension.to_string(), largest.json(&report)));
    let json = Json { totals: report.totals(), by: by.collect() };
    serde_json::to_writer(out, &json).map_err(|error| LedgerError::Temporary(error.into()))
}
