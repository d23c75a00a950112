//! `submeter export`

use std::io::Write;

use super::{CliError, Selection};
use crate::ledger::Filter;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One receipt a line, as JSON
    Jsonl,
}

#[derive(clap::Args)]
#[command(after_help = "Example: submeter export --since 2026-03 --until 2026-04 > march.jsonl")]
pub struct Options {
    #[arg(long, value_enum, ignore_case = true, default_value = "jsonl")]
    format: Format,
    /// Resume after the receipt with this sequence number
    #[arg(long, value_name = "SEQUENCE", default_value_t = 0)]
    after: u64,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(options: Options, out: &mut dyn Write) -> Result<(), CliError> {
    let (reader, filter, _) = options.selection.open()?;
    reader.receipts(Filter { after: options.after, ..filter }, |receipt| match options.format {
        Format::Jsonl => Ok(writeln!(out, "{}", receipt.to_json())?),
    })
}
