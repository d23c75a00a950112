//! `GET /api/v1/statement`, which gives what `submeter statement` prints. It never closes a month.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use clap::ValueEnum;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use jiff::Timestamp;
use serde::Deserialize;

use super::History;
use super::download::Download;
use super::history::QueryError;
use super::parameters::Selection;
use crate::reporting::report::{Dimension, ReportQuery};
use crate::reporting::statement::{BilledMonth, Format, Month, Statement, StatementOptions, TenantStatement};

/// A statement for all tenants holds its lines in memory, where these take up to about 30 MB.
const MAX_LINES: usize = 4000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StatementQuery {
    month: Option<String>,
    by: Option<String>,
    tenant: Option<String>,
    format: Option<String>,
    #[serde(default)]
    in_service: bool,
}

pub async fn statement(
    State(history): State<Arc<History>>,
    Query(query): Query<StatementQuery>,
) -> Result<Response, QueryError> {
    let bad = |text: &str| QueryError::BadRequest(text.to_owned());
    let month: Month = query.month.as_deref().unwrap_or("this").parse().map_err(bad)?;
    let format = Format::from_str(query.format.as_deref().unwrap_or("html"), true);
    let format = format.map_err(|_| bad("the format is html, csv, json or table"))?;
    let settings = history.settings();
    let written = history.read(Selection::default(), move |scope, _| {
        let grouping = ReportQuery { since: None, until: None, by: query.by };
        let by = match query.tenant {
            Some(_) => TenantStatement::BY.into(),
            None => grouping.resolve(&scope.zone).map_err(QueryError::BadRequest)?.1,
        };
        if by.iter().any(Dimension::is_time) {
            return Err(bad("overhead is shared over a whole month; for parts of one, ask for a report"));
        }
        let now = Timestamp::now();
        let first_day = month.first_day(now, &scope.zone);
        let billed = BilledMonth::read(&StatementOptions {
            sources: &scope.sources,
            zone: scope.zone.clone(),
            month,
            now,
            by: by.clone(),
            rule: None,
            currency: None,
            in_service_only: query.in_service,
            settings: &settings.terms,
            has_rate_cards: settings.has_rate_cards,
            parties: &settings.parties,
        })?;
        let download = Download::write(|out| match query.tenant {
            Some(name) => Ok(TenantStatement::new(&billed, name.trim())?.write(format, out)?),
            None if billed.count_lines(&by)? > MAX_LINES => Err(QueryError::BadRequest(format!(
                "this statement has over {MAX_LINES} lines, which is more than the dashboard holds in memory; download \
                 one tenant's statement or the CSV report, or run `submeter statement`"
            ))),
            None => Ok(Statement::new(billed, &by)?.write(format, out)?),
        });
        Ok((first_day, download?))
    });
    let (first_day, download) = written.await?;
    let (kind, ending) = match format {
        Format::Html => ("text/html; charset=utf-8", "html"),
        Format::Csv => ("text/csv; charset=utf-8", "csv"),
        Format::Json => ("application/json", "json"),
        Format::Table => ("text/plain; charset=utf-8", "txt"),
    };
    let name = format!("attachment; filename=statement-{}.{ending}", first_day.strftime("%Y-%m"));
    Ok(([(CONTENT_TYPE, kind.to_owned()), (CONTENT_DISPOSITION, name)], download).into_response())
}
