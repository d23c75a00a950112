//! Keeps each upstream's kind and readiness current.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Status, Upstream};

const PROBE_WHILE_READY: Duration = Duration::from_secs(15);
const PROBE_WHILE_NOT_READY: Duration = Duration::from_secs(1);

/// `after_round` is told whether any is down.
pub async fn watch(upstreams: Vec<Arc<Upstream>>, after_round: impl Fn(bool)) {
    let is_down = |upstream: &Upstream| matches!(upstream.status(), Some(Status::NotReady(_)));
    let mut next_full_round = Instant::now();
    loop {
        let is_full_round = Instant::now() >= next_full_round;
        if is_full_round {
            next_full_round = Instant::now() + PROBE_WHILE_READY;
        }
        for upstream in upstreams.iter().filter(|upstream| is_full_round || is_down(upstream)) {
            upstream.probe(None).await;
        }
        upstreams.iter().for_each(|upstream| upstream.close_old_connections());
        after_round(upstreams.iter().any(|upstream| is_down(upstream)));
        sleep(PROBE_WHILE_NOT_READY).await;
    }
}
