//! The state of the process at this moment: its readiness, and the dashboard's live figures and notices.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use jiff::Timestamp;
use serde::Serialize;

use super::Admin;
use super::history::QueryError;
use crate::accounting::PowerChart;
use crate::budget::BudgetStatus;
use crate::delivery;
use crate::pricing::Freshness;
use crate::telemetry::log;

const MAX_UNLISTED_BUDGETS: usize = 50;
const MAX_UNPRICED_NOTICES: usize = 5;

pub async fn readiness(State(admin): State<Arc<Admin>>) -> (StatusCode, String) {
    for upstream in admin.upstreams.iter().filter(|upstream| upstream.needs_probe()) {
        upstream.probe(None).await;
    }
    match &admin.reasons_not_ready()[..] {
        [] => (StatusCode::OK, "ready\n".to_owned()),
        reasons => (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n"),
    }
}

pub async fn status(State(admin): State<Arc<Admin>>) -> Result<Response, QueryError> {
    let shared = Arc::clone(&admin);
    Ok(admin.queries.run(move || Json(shared.status()).into_response()).await?)
}

#[derive(Serialize)]
struct Status {
    instance: String,
    time_zone: String,
    today: jiff::civil::Date,
    energy_source: &'static str,
    /// The kind of fault that keeps the sensor from giving readings. A notice describes it.
    sensor_fault: Option<&'static str>,
    /// Where clients connect.
    addresses: Vec<std::net::SocketAddr>,
    needs_key: bool,
    requests_in_flight: u32,
    power_limit_watts: Option<f64>,
    power: PowerChart,
    budgets: Vec<TenantBudget>,
    upstreams: Vec<UpstreamStatus>,
    deliveries: Vec<delivery::Status>,
    notices: Vec<Notice>,
}

#[derive(Serialize)]
struct TenantBudget {
    tenant: String,
    budget: BudgetStatus,
}

#[derive(Serialize)]
struct UpstreamStatus {
    name: Arc<str>,
    is_up: bool,
    silence_seconds: u64,
    consecutive_errors: u32,
}

/// A line at the top of the dashboard.
#[derive(Serialize)]
pub struct Notice {
    /// Whether something is wrong. Other notices only say how to read the figures.
    pub is_fault: bool,
    pub text: String,
}

impl Admin {
    fn status(&self) -> Status {
        let (accountant, zone) = (&self.accountant, self.accountant.rates.time_zone());
        let limits: Option<Vec<f64>> = self.devices.read().iter().map(|device| device.limit_watts).collect();
        let budgets = accountant.budgets.overview(MAX_UNLISTED_BUDGETS).into_iter();
        let upstreams = self.upstreams.iter().map(|upstream| UpstreamStatus {
            name: upstream.name.clone(),
            is_up: upstream.fault().is_none(),
            silence_seconds: upstream.health.silence().as_secs(),
            consecutive_errors: upstream.health.consecutive_errors(),
        });
        let needs_key = self.authenticator.read().needs_credentials();
        Status {
            instance: accountant.setup.instance.clone(),
            time_zone: zone.iana_name().unwrap_or("UTC").to_owned(),
            today: Timestamp::now().to_zoned_datetime(zone).date(),
            energy_source: accountant.setup.energy_source,
            sensor_fault: accountant.sensor_fault().map(|fault| fault.reason.into()),
            addresses: self.addresses.clone(),
            needs_key,
            requests_in_flight: accountant.requests_in_flight(),
            power_limit_watts: limits.map(|limits| limits.iter().sum()).filter(|watts| *watts > 0.0),
            power: accountant.power_chart(),
            budgets: budgets.map(|(tenant, budget)| TenantBudget { tenant, budget }).collect(),
            upstreams: upstreams.collect(),
            deliveries: self.deliveries.iter().map(|progress| progress.status()).collect(),
            notices: self.notices(),
        }
    }

    /// What keeps the process from serving. A failing sensor is no reason to take inference away, so it is not listed.
    fn reasons_not_ready(&self) -> Vec<String> {
        let ledger = &self.accountant.ledger;
        let conditions = [
            (self.has_panicked.is_cancelled(), "a thread has died"),
            (self.draining.is_cancelled(), "shutting down"),
            (self.accountant.is_stuck(), "the meter has stopped"),
            (self.accountant.budgets.refuses_inference(), "the budget store is down"),
            (self.signing_keys.are_missing(), "the identity provider's keys have not been fetched"),
        ];
        let mut reasons: Vec<String> =
            conditions.iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_string()).collect();
        let ledger_fault = ledger.fault().filter(|_| ledger.refuses_inference());
        reasons.extend(ledger_fault.map(|fault| format!("the ledger cannot be written: {fault}")));
        for upstream in &self.upstreams {
            let fault = upstream.fault().filter(|fault| fault.fails_readiness());
            reasons.extend(fault.map(|fault| format!("upstream {} {fault}", upstream.name)));
        }
        reasons
    }

    /// What is wrong, short of keeping the process from serving.
    fn warnings(&self) -> Vec<String> {
        let accountant = &self.accountant;
        let conditions = [
            (
                accountant.budgets.store_is_up() == Some(false) && !accountant.budgets.refuses_inference(),
                "The budget store is down, so budgets miss what other sidecars spend. Check it and [budget_store]; the log says why.",
            ),
            (
                self.signing_keys.are_fresh() == Some(false) && !self.signing_keys.are_missing(),
                "The identity provider does not give its keys, so tokens are checked with the last that it gave. The log says why.",
            ),
            (self.metrics.is_failing(), "The metrics exporter is failing; the log says why."),
            (
                !self.settings_are_applied.load(Ordering::Relaxed),
                "The settings file could not be reloaded, so the old settings are in force; the log says why.",
            ),
        ];
        let mut warnings: Vec<String> =
            conditions.iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_string()).collect();
        warnings.extend(self.deliveries.iter().flat_map(|progress| progress.notices()));
        let sensor_fault = accountant.sensor_fault();
        warnings.extend(
            sensor_fault.map(|fault| format!("The energy sensor is failing, so energy is estimated: {fault}.")),
        );
        let ledger_fault = accountant.ledger.fault().filter(|_| !accountant.ledger.refuses_inference());
        warnings.extend(
            ledger_fault.map(|fault| format!("The ledger cannot be written: {fault}. Receipts wait in memory.")),
        );
        for upstream in &self.upstreams {
            let fault = upstream.fault().filter(|fault| !fault.fails_readiness());
            warnings.extend(fault.map(|fault| format!("Upstream {} {fault}.", upstream.name)));
        }
        let rates = accountant.rates.at(Timestamp::now());
        for name in rates.feeds().filter(|(_, freshness)| *freshness != Freshness::Live).map(|(feed, _)| feed.name()) {
            warnings.push(format!(
                "The {name} feed has no current value, so its last good one or the fixed one is used. `submeter check` tries it."
            ));
        }
        let unpriced = accountant.unpriced_work();
        warnings.extend(unpriced.iter().take(MAX_UNPRICED_NOTICES).map(|text| format!("Unpriced: {text}.")));
        let more = unpriced.len().saturating_sub(MAX_UNPRICED_NOTICES);
        warnings.extend((more > 0).then(|| format!("Unpriced: {more} more kinds of work, which the log names.")));
        warnings
    }

    fn notices(&self) -> Vec<Notice> {
        let (source, assumed) = (self.accountant.setup.energy_source, self.accountant.rates.assumed());
        let dropped = log::dropped_lines();
        let remarks = [
            (source == "simulated").then(|| "This is the demo: the model server and the GPU are simulated.".to_owned()),
            (source == "estimate").then(|| {
                "Energy is estimated, not measured: no sensor is in use. Run submeter check to see why.".to_owned()
            }),
            (!assumed.is_empty())
                .then(|| format!("These rates are defaults, not your settings: {}.", assumed.join(", "))),
            (dropped > 0)
                .then(|| format!("{dropped} lines of the log were dropped: standard error did not take them.")),
        ];
        let silent = self.upstreams.iter().filter_map(|upstream| {
            let seconds = upstream.health.suspicious_silence().filter(|_| upstream.fault().is_none())?.as_secs();
            Some(format!(
                "Upstream {} has given no output for {seconds} s. That is normal during a long unstreamed answer; \
                 if the devices are idle, restart it.",
                upstream.name
            ))
        });
        let not_ready = self.reasons_not_ready().into_iter().map(|reason| format!("Not ready: {reason}."));
        let faults = not_ready.chain(self.warnings()).map(|text| Notice { is_fault: true, text });
        faults.chain(silent.chain(remarks.into_iter().flatten()).map(|text| Notice { is_fault: false, text })).collect()
    }
}
