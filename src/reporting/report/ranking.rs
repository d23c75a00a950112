//! A list of tenants, users or models that can be searched, sorted and paged, whatever its length.

use std::io;

use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use crate::ledger::Amounts;
use crate::reporting::groups::{Groups, Sum};
use crate::reporting::output::Record;

/// What a ranking is sorted by. Each is a column of its table.
#[derive(Clone, Copy, Debug, Default, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RankOrder {
    Name,
    Requests,
    Input,
    Output,
    Energy,
    #[default]
    Cost,
    Charge,
    Carbon,
}

/// The sum for one name in one currency.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Line {
    pub amounts: Amounts,
    /// Whether some of it is from tenants under the one that it is named for.
    pub is_department: bool,
    pub is_corrected: bool,
}

impl Sum for Line {
    fn merge(&mut self, other: &Self) {
        self.amounts += other.amounts;
        self.is_department |= other.is_department;
        self.is_corrected |= other.is_corrected;
    }
}

/// One page of a ranking.
#[derive(Clone)]
pub struct RankPage {
    /// Text that a name must hold, in any letter case.
    pub search: String,
    pub order: RankOrder,
    pub is_ascending: bool,
    pub offset: u32,
    pub limit: u32,
}

#[derive(Serialize)]
pub struct Ranked {
    rows: Vec<Row>,
    /// How many rows the search finds, on all pages.
    matches: i64,
}

struct Row {
    name: Option<String>,
    currency: String,
    line: Line,
}

impl Serialize for Row {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Json<'a> {
            #[serde(flatten)]
            figures: Record<'a>,
            is_department: bool,
            is_corrected: bool,
        }
        let (Line { amounts, is_department, is_corrected }, mut figures) = (&self.line, Record::default());
        figures.text("name", self.name.as_deref());
        figures.text("currency", Some(&self.currency));
        add_amounts(&mut figures, amounts);
        Json { figures, is_department: *is_department, is_corrected: *is_corrected }.serialize(serializer)
    }
}

/// Adds the few figures that the dashboard lists and draws, under the names that a report has for them.
pub(super) fn add_amounts(record: &mut Record<'_>, amounts: &Amounts) {
    record.count("requests", amounts.requests);
    record.count("input_tokens", amounts.input_tokens);
    record.count("output_tokens", amounts.output_tokens);
    record.number("energy_joules", amounts.usage.joules.decimal());
    record.number("cost", amounts.price.cost().decimal());
    record.number("charge", amounts.charge.map(|charge| charge.decimal()));
    record.number("carbon_g_co2eq", amounts.price.carbon.decimal());
}

/// The sums by name, in a table of SQLite's: in memory up to 2 MB, and beyond that in a file that has no name.
pub struct Ranking(Connection);

impl Ranking {
    /// The key of each of `lines` is a name and a currency.
    pub(super) fn new(lines: Groups<Line>) -> io::Result<Self> {
        let fill = || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            let connection = Connection::open("")?;
            // `name` is in lower case, and the figures are only for sorting. `line` has all of it exactly.
            connection.execute_batch(
                "PRAGMA journal_mode = OFF; BEGIN;
                 CREATE TABLE lines (name, requests, input, output, energy, cost, charge, carbon, line)",
            )?;
            let mut insert = connection.prepare("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
            for group in lines.sorted()? {
                let (key, line) = group?;
                let (name, amounts) = (key.first().and_then(Option::as_deref), line.amounts);
                insert.execute((
                    name.unwrap_or_default().to_lowercase(),
                    amounts.requests as f64,
                    amounts.input_tokens as f64,
                    amounts.output_tokens as f64,
                    amounts.usage.joules.to_f64(),
                    amounts.price.cost().to_f64(),
                    amounts.charge.map(|charge| charge.to_f64()),
                    amounts.price.carbon.to_f64(),
                    postcard::to_stdvec(&(name, key.last().and_then(Option::as_deref).unwrap_or_default(), &line))?,
                ))?;
            }
            drop(insert);
            connection.execute_batch("COMMIT")?;
            Ok(connection)
        };
        fill().map(Self).map_err(io::Error::other)
    }

    pub fn page(&self, page: &RankPage) -> io::Result<Ranked> {
        let (search, direction) = (page.search.trim().to_lowercase(), if page.is_ascending { "ASC" } else { "DESC" });
        let read = || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            let matches =
                self.0.query_row("SELECT count(*) FROM lines WHERE instr(name, ?)", [&search], |row| row.get(0))?;
            let mut select = self.0.prepare(&format!(
                "SELECT (SELECT line FROM lines WHERE rowid = id) FROM (
                     SELECT rowid AS id FROM lines WHERE instr(name, ?) ORDER BY {} {direction}, rowid LIMIT ? OFFSET ?)",
                page.order
            ))?;
            let mut rows = Vec::new();
            for stored in select.query_map((&search, page.limit, page.offset), |row| row.get::<_, Vec<u8>>(0))? {
                let (name, currency, line) = postcard::from_bytes(&stored?)?;
                rows.push(Row { name, currency, line });
            }
            Ok(Ranked { rows, matches })
        };
        read().map_err(io::Error::other)
    }
}
