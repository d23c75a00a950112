//! The routes of `submeter dashboard`, which has ledgers to show but no proxy, and so no live power and no budgets.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::routing::get;
use axum::{Json, Router};
use http::StatusCode;
use itertools::Itertools;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::history::QueryError;
use super::status::Notice;
use super::{Access, History, Ledgers, with_dashboard};
use crate::ledger::LedgerError;
use crate::query_queue::QueryQueue;
use crate::warehouse::LastReport;

/// The longest that the warehouse may take to say who has reported.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A sidecar reports every second, and retries at least every 15.
const SILENT_AFTER: SignedDuration = SignedDuration::from_secs(20);
/// An instance that has been silent for this long has probably been retired, so it is no longer a fault.
const RETIRED_AFTER: SignedDuration = SignedDuration::from_hours(24);
/// How many instances a notice names.
const MAX_NAMES: usize = 5;

struct Fleet {
    history: Arc<History>,
    queue: QueryQueue,
}

pub fn fleet_routes(history: History, access: Access) -> Router {
    let history = Arc::new(history);
    let fleet = Arc::new(Fleet { history: Arc::clone(&history), queue: QueryQueue::default() });
    let routes = Router::new().route("/readyz", get(readiness)).route("/api/v1/status", get(status));
    with_dashboard(routes.with_state(fleet), history, Arc::new(access))
}

#[derive(Serialize)]
struct Status {
    time_zone: String,
    today: jiff::civil::Date,
    instances: Vec<Instance>,
    notices: Vec<Notice>,
}

#[derive(Serialize)]
struct Instance {
    name: String,
    reported_at: Timestamp,
    silence_seconds: i64,
    is_silent: bool,
    backlog: u64,
}

impl Fleet {
    /// The site's time zone, and each instance's last report. For a file, that is the end of its last entry.
    async fn read(&self) -> Result<Result<(TimeZone, Vec<LastReport>), LedgerError>, QueryError> {
        let history = Arc::clone(&self.history);
        let read = self.queue.run(move || {
            if let Ledgers::Warehouse(warehouse) = &history.ledgers {
                // This comes first, since it gives up on a database that hangs.
                let reports = warehouse.last_reports(TIMEOUT)?;
                return Ok((history.open()?.zone, reports));
            }
            let (scope, now, mut reports) = (history.open()?, Timestamp::now(), Vec::new());
            for source in &scope.sources {
                let Some((_, reported_at)) = source.in_service()? else { continue };
                let (instance, age) = (source.instance()?, now.duration_since(reported_at));
                reports.push(LastReport { instance, reported_at, age, backlog: 0 });
            }
            Ok((scope.zone, reports))
        });
        Ok(read.await?)
    }
}

async fn readiness(State(fleet): State<Arc<Fleet>>) -> Result<(StatusCode, String), QueryError> {
    Ok(match fleet.read().await? {
        Ok(_) => (StatusCode::OK, "ready\n".to_owned()),
        // This route needs no token, and the cause can name the database and its user.
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "the ledgers cannot be read; the dashboard says why\n".to_owned()),
    })
}

async fn status(State(fleet): State<Arc<Fleet>>) -> Result<Json<Status>, QueryError> {
    let (zone, reports, notices) = match fleet.read().await? {
        Ok((zone, reports)) => {
            let notices = notices(&reports);
            (zone, reports, notices)
        }
        Err(error) => {
            let notice = Notice { is_fault: true, text: format!("The ledgers cannot be read: {error}.") };
            (fleet.history.settings().time_zone.clone().unwrap_or(TimeZone::UTC), Vec::new(), vec![notice])
        }
    };
    let instances = reports.into_iter().map(|LastReport { instance, reported_at, age, backlog }| Instance {
        name: instance,
        reported_at,
        silence_seconds: age.as_secs().max(0),
        is_silent: age >= SILENT_AFTER,
        backlog,
    });
    Ok(Json(Status {
        time_zone: zone.iana_name().unwrap_or("UTC").to_owned(),
        today: zone.to_datetime(Timestamp::now()).date(),
        instances: instances.collect(),
        notices,
    }))
}

fn notices(reports: &[LastReport]) -> Vec<Notice> {
    let notice = |is_fault, is_meant: fn(&LastReport) -> bool, what: &str, advice: &str| {
        let names = reports.iter().filter(|report| is_meant(report)).map(|report| &report.instance).collect_vec();
        let more = names.len().checked_sub(MAX_NAMES).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
        let listed = names.iter().take(MAX_NAMES).join(", ") + &more.unwrap_or_default();
        (!names.is_empty()).then(|| Notice { is_fault, text: format!("{what}: {listed}. {advice}") })
    };
    let all = [
        notice(
            true,
            |report| (SILENT_AFTER..RETIRED_AFTER).contains(&report.age),
            "Not reporting",
            "Anything served since is missing here. Check the sidecar and its own dashboard.",
        ),
        notice(
            false,
            |report| report.backlog > 0 && report.age < SILENT_AFTER,
            "Catching up",
            "The latest receipts are not here yet.",
        ),
        notice(
            false,
            |report| report.age >= RETIRED_AFTER,
            "No report for over a day",
            "That is as expected for an instance that has been retired.",
        ),
    ];
    all.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_a_fault_until_it_looks_like_retirement() {
        let report = |instance: &str, seconds, backlog| LastReport {
            instance: instance.to_owned(),
            reported_at: Timestamp::UNIX_EPOCH,
            age: SignedDuration::from_secs(seconds),
            backlog,
        };
        assert!(notices(&[report("well", 2, 0)]).is_empty());
        let mut reports = vec![report("well", 2, 0), report("late", 2, 9000), report("gone", 90_000, 0)];
        reports.extend((0..7).map(|number| report(&format!("n{number}"), 30, 0)));
        let found = notices(&reports);
        let starts = found.iter().map(|notice| (notice.is_fault, notice.text.split('.').next().unwrap())).collect_vec();
        let expected = [
            (true, "Not reporting: n0, n1, n2, n3, n4 and 2 more"),
            (false, "Catching up: late"),
            (false, "No report for over a day: gone"),
        ];
        assert_eq!(starts, expected);
    }
}
