//! The metrics that are looked up when they are read.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

use super::Backlog;
use crate::sensor::{Channel, Gauges};
use crate::settle::Books;

pub struct Watched {
    pub books: Arc<Books>,
    pub devices: Gauges,
    /// None if no spans are sent.
    pub backlog: Option<Arc<Backlog>>,
}

/// Its name, unit, meaning and value.
type Gauge<Of> = (&'static str, &'static str, &'static str, fn(&Of) -> Option<f64>);

const OF_THE_PROCESS: [Gauge<Watched>; 5] = [
    ("submeter.sensor.up", "", "1 while energy is measured, 0 while it is estimated.", |watched| {
        Some(watched.books.sensor_health().is_up.into())
    }),
    ("submeter.sensor.age", "s", "Time since the last energy reading.", |watched| {
        Some(watched.books.sensor_health().age.as_secs_f64())
    }),
    ("submeter.requests.in_flight", "", "Metered requests that have not ended.", |watched| {
        Some(watched.books.requests_in_flight() as f64)
    }),
    ("submeter.ledger.up", "", "1 while the ledger can be written.", |watched| {
        Some((!watched.books.ledger.is_failing()).into())
    }),
    ("submeter.export.backlog", "", "Entries whose spans the collector has yet to take.", |watched| {
        Some(watched.backlog.as_ref().map_or(0, |backlog| backlog.waiting()) as f64)
    }),
];

const OF_A_DEVICE: [Gauge<Channel>; 3] = [
    ("submeter.device.power", "W", "A device's power.", |device| device.watts),
    ("submeter.device.power_limit", "W", "The cap on a device's power.", |device| device.limit_watts),
    ("submeter.device.temperature", "Cel", "A device's temperature.", |device| device.celsius),
];

pub fn register(meter: &Meter, watched: &Arc<Watched>) {
    let gauge = |name, unit, meaning| meter.f64_observable_gauge(name).with_unit(unit).with_description(meaning);
    for (name, unit, meaning, value) in OF_THE_PROCESS {
        let watched = Arc::clone(watched);
        let gauge = gauge(name, unit, meaning);
        gauge
            .with_callback(move |gauge| value(&watched).into_iter().for_each(|value| gauge.observe(value, &[])))
            .build();
    }
    for (name, unit, meaning, value) in OF_A_DEVICE {
        let watched = Arc::clone(watched);
        let gauge = gauge(name, unit, meaning).with_callback(move |gauge| {
            // A sensor that hangs would leave its last figures standing.
            for device in watched.devices.read().into_iter().filter(|_| watched.books.sensor_health().is_up) {
                if let Some(value) = value(&device) {
                    gauge.observe(value, &[KeyValue::new("device", device.id)]);
                }
            }
        });
        gauge.build();
    }
    let backlog = watched.backlog.clone();
    let rejected =
        meter.u64_observable_counter("submeter.export.rejected").with_description("Spans that the collector rejected.");
    rejected
        .with_callback(move |total| total.observe(backlog.as_ref().map_or(0, |backlog| backlog.rejected()), &[]))
        .build();
}
