//! What `check` prints and `serve` logs about the sensor and the rates, in the same words.

use crate::config::Config;
use crate::service::Energy;
use crate::telemetry::{Destination, Destinations};

pub struct Finding {
    pub topic: &'static str,
    pub text: String,
    /// The figures are worse than they could be.
    pub is_warning: bool,
}

pub fn energy(energy: &Energy, config: &Config) -> Vec<Finding> {
    let (source, assumed) = (&energy.source, energy.assumptions);
    let finding = |text, is_warning| Finding { topic: "energy", text, is_warning };
    let mut findings = vec![match source.sensor {
        Some(_) => finding(format!("measured by {}, read every {:?}", source.name, config.energy.interval.0), false),
        None => {
            let watts = format!("{:.0} W while busy and {:.0} W while idle", assumed.busy_watts, assumed.idle_watts);
            match config.energy.watts {
                Some(_) => finding(format!("an estimate, not measured: {watts}, as set"), true),
                None => finding(
                    format!("an estimate, not measured: {watts} is an assumption; set [energy] watts and idle_watts"),
                    true,
                ),
            }
        }
    }];
    for device in &source.devices {
        let limit = device.limit_watts.map(|watts| format!(", limit {watts:.0} W")).unwrap_or_default();
        findings.push(finding(format!("device {} ({}{limit})", device.id, device.description), false));
    }
    findings.extend(source.notes.iter().map(|note| finding(note.clone(), source.sensor.is_some())));
    findings
}

pub fn rates(config: &Config) -> impl Iterator<Item = Finding> {
    config.rates.describe().into_iter().map(|rate| Finding {
        topic: rate.what,
        is_warning: rate.cure.is_some(),
        text: rate.cure.map_or(rate.value.clone(), |cure| format!("{} is an assumption; set {cure}", rate.value)),
    })
}

pub fn telemetry(destinations: &Destinations) -> [Finding; 2] {
    let finding = |topic, destination: &Option<Destination>, otherwise: &str| {
        let sent =
            |to: &Destination| format!("sent to {} over {}", to.endpoint, if to.is_grpc { "gRPC" } else { "HTTP" });
        Finding { topic, text: destination.as_ref().map_or(otherwise.to_owned(), sent), is_warning: false }
    };
    [
        finding("spans", &destinations.spans, "not sent; set OTEL_EXPORTER_OTLP_ENDPOINT to send them"),
        finding("metrics", &destinations.metrics, "only at /metrics on the admin port"),
    ]
}
