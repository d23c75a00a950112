//! A report as a table, JSON or CSV.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};
use serde::{Serialize, Serializer};

use super::{Report, Sums};
use crate::receipt::Field;
use crate::units::Decimal;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

type Fields<'a> = Vec<(String, Option<Field<'a>>)>;

struct Object<'a>(Fields<'a>);

impl Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl Report {
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Table => self.write_table(out),
            Format::Csv => self.write_csv(out),
            Format::Json => {
                #[derive(Serialize)]
                struct Json<'a> {
                    rows: Vec<Object<'a>>,
                    totals: Object<'a>,
                }
                serde_json::to_writer_pretty(
                    &mut *out,
                    &Json { rows: self.row_fields().map(Object).collect(), totals: Object(self.total_fields()) },
                )?;
                writeln!(out)
            }
        }
    }

    fn row_fields(&self) -> impl Iterator<Item = Fields<'_>> {
        self.rows.iter().map(|((key, _), sums)| {
            let key = self
                .by
                .iter()
                .zip(key)
                .map(|(dimension, value)| (dimension.to_string(), value.as_deref().map(Field::Text)));
            key.chain(sums.fields()).collect()
        })
    }

    fn total_fields(&self) -> Fields<'_> {
        let mut fields = self.requests.fields();
        let overhead = self.overhead.iter().map(|(account, sums)| (account.name(), sums));
        let is_one_currency = self.metered.cost.len() <= 1;
        for (name, sums) in [("metered", &self.metered), ("request", &self.requests)].into_iter().chain(overhead) {
            let amounts = [
                ("joules", Some(sums.usage.joules.decimal())),
                ("seconds", Some(sums.usage.seconds.decimal())),
                ("cost", is_one_currency.then(|| sums.price.cost().decimal())),
                ("carbon_g_co2eq", Some(sums.price.carbon.decimal())),
            ];
            fields.extend(amounts.map(|(amount, value)| (format!("{name}_{amount}"), value.map(Field::Number))));
        }
        fields.push(("unmeasured_seconds".to_owned(), Some(Field::Number(self.unmeasured.decimal()))));
        if let Some((_, currency)) = fields.iter_mut().find(|(name, _)| name == "currency") {
            *currency = self.metered.one_cost().map(|(currency, _)| Field::Text(currency));
        }
        fields
    }

    fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut csv = csv::Writer::from_writer(out);
        let names =
            self.by.iter().map(ToString::to_string).chain(self.requests.fields().into_iter().map(|(name, _)| name));
        csv.write_record(names)?;
        for fields in self.row_fields() {
            csv.write_record(fields.into_iter().map(|(_, value)| match value {
                // A spreadsheet would run it as a formula.
                Some(Field::Text(text)) if text.trim_start().starts_with(['=', '+', '-', '@']) => format!("'{text}"),
                value => value.map(|value| value.to_string()).unwrap_or_default(),
            }))?;
        }
        csv.flush()
    }

    fn write_table(&self, out: &mut dyn Write) -> io::Result<()> {
        let labels = self.by.len();
        let columns = ["requests", "input tokens", "output tokens", "joules", "J/output token", "cost", "gCO2e"];
        let header = self.by.iter().map(ToString::to_string).chain(columns.map(String::from));
        let line = |key: Vec<String>, sums: &Sums| {
            let joules = sums.usage.joules.to_f64();
            let per_token =
                if sums.output_tokens > 0 { rounded(joules / sums.output_tokens as f64) } else { "-".to_owned() };
            let counts = [sums.requests, sums.input_tokens, sums.output_tokens].map(|count| count.to_string());
            [&key[..], &counts, &[rounded(joules), per_token, sums.costs(), rounded(sums.price.carbon.to_f64())]]
                .concat()
        };
        let rows = self.rows.iter().map(|((key, _), sums)| {
            line(key.iter().map(|value| value.clone().unwrap_or("-".to_owned())).collect(), sums)
        });
        let all = (0..labels).map(|column| if column == 0 { "(all)" } else { "" }.to_owned()).collect();
        writeln!(out, "{}\n", table(header, rows.chain([line(all, &self.requests)]), labels))?;

        let overhead = self.overhead.iter().map(|(account, sums)| (account.name(), sums));
        let accounts =
            [("requests", &self.requests)].into_iter().chain(overhead).chain([("metered", &self.metered)]).map(
                |(name, sums)| {
                    let (seconds, joules) = (rounded(sums.usage.seconds.to_f64()), rounded(sums.usage.joules.to_f64()));
                    vec![name.to_owned(), seconds, joules, sums.costs(), rounded(sums.price.carbon.to_f64())]
                },
            );
        writeln!(out, "{}", table(["account", "seconds", "joules", "cost", "gCO2e"].map(String::from), accounts, 1))?;

        let Sums { requests, estimated_energy, estimated_tokens, .. } = self.requests;
        if estimated_energy > 0 || self.unmeasured.raw() > 0 {
            let seconds = rounded(self.unmeasured.to_f64());
            writeln!(
                out,
                "\nEnergy is estimated, not measured, for {seconds} s and {estimated_energy} of {requests} requests."
            )?;
        }
        if estimated_tokens > 0 {
            writeln!(out, "\nTokens are estimated for {estimated_tokens} of {requests} requests.")?;
        }
        Ok(())
    }
}

impl Sums {
    fn fields(&self) -> Fields<'_> {
        let (count, number) = (|count| Some(Field::Count(count)), |number| Some(Field::Number(number)));
        let money = |amount: Decimal| number(amount).filter(|_| self.cost.len() <= 1);
        let fields = [
            ("requests", count(self.requests)),
            ("input_tokens", count(self.input_tokens)),
            ("cached_tokens", count(self.cached_tokens)),
            ("output_tokens", count(self.output_tokens)),
            ("busy_seconds", number(self.usage.seconds.decimal())),
            ("energy_joules", number(self.usage.joules.decimal())),
            ("facility_energy_joules", number(self.price.facility_energy.decimal())),
            ("cost", money(self.price.cost().decimal())),
            ("electricity_cost", money(self.price.electricity.decimal())),
            ("hardware_cost", money(self.price.hardware.decimal())),
            ("currency", self.one_cost().map(|(currency, _)| Field::Text(currency))),
            ("carbon_g_co2eq", number(self.price.carbon.decimal())),
            ("requests_with_estimated_tokens", count(self.estimated_tokens)),
            ("requests_with_estimated_energy", count(self.estimated_energy)),
        ];
        fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn costs(&self) -> String {
        let costs: Vec<String> =
            self.cost.iter().map(|(currency, cost)| format!("{} {currency}", rounded(cost.to_f64()))).collect();
        if costs.is_empty() { "0".to_owned() } else { costs.join(" + ") }
    }
}

/// Three significant digits, and no fewer than the whole ones.
pub fn rounded(value: f64) -> String {
    let places = if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) };
    format!("{value:.*}", places as usize)
}

/// The first `labels` columns are text, and the rest figures.
pub fn table(
    header: impl IntoIterator<Item = String>,
    rows: impl Iterator<Item = Vec<String>>,
    labels: usize,
) -> String {
    // A model's name could hold a terminal's escape codes.
    let printable = |row: Vec<String>| row.into_iter().map(|cell| cell.replace(char::is_control, "\u{fffd}"));
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows.map(printable));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if index == 0 { 0 } else { 2 }, 0));
        column.set_cell_alignment(if index < labels { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt()
}
