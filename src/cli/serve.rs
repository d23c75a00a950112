//! `submeter serve`

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::{CliError, Target, block_on, findings};
use crate::sensor::Source;
use crate::service::{Energy, Service};
use crate::telemetry::Destination;

pub fn run(target: Target) -> Result<(), CliError> {
    let config = target.load()?;
    let (data_dir, spans) = (config.data_dir()?, Destination::from_environment()?);
    let energy = Energy::new(Source::open(&config.energy)?, &config);
    let mut found = findings::energy(&energy, &config);
    found.extend(findings::rates(&config).chain([findings::spans(spans.as_ref())]));
    log_to_stderr(LevelFilter::INFO);

    block_on(async {
        let mut signals = StopSignals::listen()?;
        let service = Service::start(&config, &data_dir, energy, spans.as_ref())?;
        for finding in found {
            match finding.is_warning {
                true => tracing::warn!("{}: {}", finding.topic, finding.text),
                false => tracing::info!("{}: {}", finding.topic, finding.text),
            }
        }
        tracing::info!("ledger: {}", data_dir.display());
        tracing::info!("admin on http://{}", service.admin_address);
        for (address, upstream) in service.addresses.iter().zip(&config.upstreams) {
            tracing::info!("listening on http://{address} for {}", upstream.url);
        }
        signals.next().await;
        tracing::info!("draining for up to {:?}; signal again to stop at once", config.limits.drain.0);
        Ok(service.stop(signals.next()).await?)
    })
}

/// Only submeter's own lines: a library's could quote a header.
pub fn log_to_stderr(level: LevelFilter) {
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("submeter", level)).init();
}

pub struct StopSignals([Signal; 2]);

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
