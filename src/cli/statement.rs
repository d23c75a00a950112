//! `submeter statement`

use std::io::Write;

use jiff::Timestamp;

use super::CliError;
use super::selection::Ledgers;
use crate::pricing::Currency;
use crate::reporting::report::Dimension;
use crate::reporting::statement::{
    BilledMonth, Format, Month, Rule, Statement, StatementOptions, TenantStatement, YearStatement,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  submeter statement --by parent
  submeter statement --month 2026-03 --close
  submeter statement --month 2026-03 --tenant search --format html > march.html
  submeter statement --year 2026")]
pub struct Options {
    /// Such as 2026-03, "March 2026", or last [default: this, or last with --close]
    #[arg(long)]
    month: Option<Month>,
    /// Any of tenant, user, parent, root, instance, model, upstream, operation, outcome, tag:KEY
    #[arg(long, value_name = "KEYS", value_delimiter = ',', default_value = "tenant", value_parser = dimension)]
    by: Vec<Dimension>,
    /// Only this tenant's lines, by model, to send to it
    #[arg(long, value_name = "NAME", conflicts_with = "by")]
    tenant: Option<String>,
    /// Number and freeze the month. Later corrections and late entries appear in the next statement
    #[arg(long)]
    close: bool,
    /// The year's energy, water and carbon by month, in place of a month's cost
    #[arg(long, value_parser = clap::value_parser!(i16).range(2000..3000))]
    #[arg(conflicts_with_all = ["month", "tenant", "close", "currency"])]
    year: Option<i16>,
    /// What each tenant's share of the overhead goes by [default: time]
    #[arg(long, value_name = "RULE", value_enum, ignore_case = true)]
    allocate: Option<Rule>,
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    format: Format,
    /// Count each ledger's hardware only from its first entry to its last, for nodes that come and go
    #[arg(long)]
    in_service: bool,
    /// If the month had several [default: the last one]
    #[arg(long, value_name = "CODE", value_parser = |input: &str| Currency::try_from(input.to_owned()))]
    currency: Option<Currency>,
    #[command(flatten)]
    ledgers: Ledgers,
}

fn dimension(input: &str) -> Result<Dimension, String> {
    let dimension = Some(input.parse::<Dimension>()?).filter(|dimension| !dimension.is_time());
    dimension.ok_or("overhead is shared over a whole month; for parts of one, use `submeter report`".to_owned())
}

pub fn run(options: Options, out: &mut dyn Write) -> Result<(), CliError> {
    let (scope, config) = options.ledgers.open()?;
    let request = StatementOptions {
        sources: &scope.sources,
        zone: scope.zone.clone(),
        month: options.month.unwrap_or(Month::Ago(options.close.into())),
        now: Timestamp::now(),
        by: if options.tenant.is_some() { TenantStatement::BY.into() } else { options.by },
        rule: options.allocate,
        currency: options.currency.map(|currency| currency.0),
        in_service_only: options.in_service,
        settings: &config.pricing.terms,
        has_rate_cards: config.pricing.has_card_for(None),
        parties: &config.parties,
    };
    if let Some(year) = options.year {
        return Ok(YearStatement::build(&request, year)?.write(options.format, out)?);
    }
    let month = if options.close { BilledMonth::close(&request)? } else { BilledMonth::read(&request)? };
    Ok(match options.tenant {
        Some(name) => TenantStatement::new(&month, name.trim())?.write(options.format, out),
        None => Statement::new(month, &request.by)?.write(options.format, out),
    }?)
}
