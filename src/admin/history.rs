//! The dashboard's view of the ledgers: their sums over a period.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;

use super::download::Download;
use super::parameters::{Direction, Limit, Selected, Selection};
use super::{Ledgers, ReportSettings};
use crate::ledger::{Filter, LedgerError};
use crate::query_queue::{QueryQueue, QueueError};
use crate::reporting::report::{
    Dimension, Drilldown, Level, RankOrder, RankPage, Report, ReportQuery, Scope, write_overview,
};
use crate::reporting::statement::StatementError;

/// How many drill-downs are kept to be paged through. Each holds at most about 2 MB.
const KEPT_DRILLDOWNS: usize = 3;
const JSON: [(http::HeaderName, &str); 1] = [(CONTENT_TYPE, "application/json")];

/// Writes a report of a selection, grouped by some dimensions.
type WriteReport = fn(&Scope, &Filter, Vec<Dimension>, &mut dyn Write) -> Result<(), LedgerError>;

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("{0}")]
    BadRequest(String),
    #[error("no such receipt; a request has one once it has ended, until retention deletes it")]
    NoSuchReceipt,
    #[error(transparent)]
    Statement(#[from] StatementError),
    #[error(transparent)]
    Ledger(#[from] LedgerError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Queue(#[from] QueueError),
}

impl IntoResponse for QueryError {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Ledger(_)
            | Self::Io(_)
            | Self::Queue(_)
            | Self::Statement(StatementError::Ledger(_) | StatementError::Damaged(_)) => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            Self::BadRequest(_) => StatusCode::BAD_REQUEST,
            Self::NoSuchReceipt | Self::Statement(_) => StatusCode::NOT_FOUND,
        };
        (status, format!("{self}\n")).into_response()
    }
}

/// The ledgers that the dashboard shows.
pub struct History {
    pub(super) ledgers: Ledgers,
    settings: RwLock<Arc<ReportSettings>>,
    /// For what reads a whole period.
    reports: QueryQueue,
    /// For what is quick, so that it waits for no report.
    pub(super) lookups: QueryQueue,
    /// The latest first.
    drilldowns: Mutex<VecDeque<((Selection, Level), Drilldown)>>,
}

impl History {
    pub fn new(ledgers: Ledgers, settings: ReportSettings) -> Self {
        let (settings, [reports, lookups]) = (RwLock::new(Arc::new(settings)), Default::default());
        Self { ledgers, settings, reports, lookups, drilldowns: Mutex::default() }
    }

    pub fn set_settings(&self, settings: ReportSettings) {
        *self.settings.write() = Arc::new(settings);
    }

    pub(super) fn settings(&self) -> Arc<ReportSettings> {
        Arc::clone(&self.settings.read())
    }

    /// Opens the ledgers, which blocks.
    pub(super) fn open(&self) -> Result<Scope, LedgerError> {
        self.ledgers.open(&self.settings())
    }

    /// Runs a query over a selection, after those that came before it.
    pub(super) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        selection: Selection,
        query: impl FnOnce(&Scope, &Filter) -> Result<T, QueryError> + Send + 'static,
    ) -> Result<T, QueryError> {
        let history = Arc::clone(self);
        self.reports.run(move || query(&selection.narrow(history.open()?)?, &selection.filter)).await?
    }

    async fn download(
        self: &Arc<Self>,
        Selected(selection, Grouping { by }): Selected<Grouping>,
        write: WriteReport,
    ) -> Result<Download, QueryError> {
        self.read(selection, move |scope, filter| {
            let query = ReportQuery { since: None, until: None, by };
            let (_, by) = query.resolve(&scope.zone).map_err(QueryError::BadRequest)?;
            Download::write(|out| Ok(write(scope, filter, by, out)?))
        })
        .await
    }

    /// A page of the drill-down that was last read for `key`, if it is still kept.
    fn kept_page(&self, key: &(Selection, Level), page: &RankPage) -> Result<Option<Response>, QueryError> {
        let kept = self.drilldowns.lock();
        let found = kept.iter().find(|(own, _)| own == key);
        Ok(found.map(|(_, drilldown)| drilldown.page(page)).transpose()?.map(|page| Json(page).into_response()))
    }

    fn keep(&self, key: (Selection, Level), drilldown: Drilldown) {
        let mut kept = self.drilldowns.lock();
        kept.retain(|(own, _)| *own != key);
        kept.push_front((key, drilldown));
        kept.truncate(KEPT_DRILLDOWNS);
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grouping {
    by: Option<String>,
}

pub async fn overview(
    State(history): State<Arc<History>>,
    Selected(selection, _): Selected<Grouping>,
) -> Result<Response, QueryError> {
    let overview =
        history.read(selection, |scope, filter| Download::write(|out| Ok(write_overview(scope, filter, out)?)));
    Ok((JSON, overview.await?).into_response())
}

pub async fn report(State(history): State<Arc<History>>, query: Selected<Grouping>) -> Result<Response, QueryError> {
    Ok((JSON, history.download(query, Report::stream_json).await?).into_response())
}

pub async fn report_csv(
    State(history): State<Arc<History>>,
    query: Selected<Grouping>,
) -> Result<Response, QueryError> {
    let headers =
        [(CONTENT_TYPE, "text/csv; charset=utf-8"), (CONTENT_DISPOSITION, "attachment; filename=submeter.csv")];
    Ok((headers, history.download(query, Report::stream_csv).await?).into_response())
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct UsageQuery {
    by: Level,
    search: String,
    sort: RankOrder,
    order: Direction,
    offset: u32,
    limit: Limit,
    /// Whether the sums that were last read for this selection will do. They spare a search a pass over the period.
    reuse: bool,
}

/// A selection's totals and spending over time, with one page of its departments, tenants, users or models.
pub async fn usage(
    State(history): State<Arc<History>>,
    Selected(selection, query): Selected<UsageQuery>,
) -> Result<Response, QueryError> {
    let UsageQuery { by, search, sort, order, offset, limit, reuse } = query;
    let page = RankPage { search, order: sort, is_ascending: order == Direction::Asc, offset, limit: limit.0 };
    let (key, shared) = ((selection.clone(), by), Arc::clone(&history));
    if reuse {
        let (key, shared, page) = (key.clone(), Arc::clone(&history), page.clone());
        if let Some(response) = history.lookups.run(move || shared.kept_page(&key, &page)).await?? {
            return Ok(response);
        }
    }
    let fresh = history.read(selection, move |scope, filter| {
        let drilldown = Drilldown::read(scope, filter, by)?;
        let response = Json(drilldown.page(&page)?).into_response();
        shared.keep(key, drilldown);
        Ok(response)
    });
    fresh.await
}
