//! Books a prompt's work in the slices that had time for it.

use std::ops::Range;

use super::request::Request;
use super::timeline::{Timeline, start_of};
use super::work::Work;

/// A prefill runs without a break, and takes at least this part of the time while it does.
const DENSITY: f64 = 0.3;
/// The claim on a slice that nothing else explains. It yields to any request with a better one.
const FAINT_CLAIM: f64 = 0.05;

struct Claim {
    slice: u64,
    seconds: f64,
    /// The most that the slice could give.
    overlap: f64,
}

/// Places a prefill that ended with `time`, as a stream's first token shows.
///
/// Without a cached count, the prompt is charged no more than it had time for.
pub fn place_before(request: &mut Request, timeline: &mut Timeline, seconds: &[Work], time: Range<f64>) {
    let (whole, uncached) = (request.prompt.tokens as f64, request.prompt.uncached());
    let needed = Work::prefill(uncached, whole).priced(&seconds[request.model]);
    let (mut left, mut is_running, mut claims) = (needed, true, Vec::new());
    for (index, overlap) in timeline.overlaps(time.clone()).rev() {
        let slice = &timeline[index];
        let explained = slice.priced(seconds, |batch| batch.known + batch.guessed.decode_part());
        let free = overlap.min(slice.busy - explained).max(0.0);
        let taken = if is_running { free.min(left) } else { 0.0 };
        is_running &= claims.is_empty() || free >= overlap * DENSITY;
        left -= taken;
        let seconds = if slice.has_known_work() { taken } else { taken.max(free * FAINT_CLAIM) };
        claims.push(Claim { slice: index, seconds, overlap });
    }
    let all_ran_here = request.prompt.cached.is_some() && time.start >= start_of(timeline.first());
    if all_ran_here {
        book(request, timeline, claims, left, Work::prefill(uncached, whole));
    } else if needed > 0.0 {
        book(request, timeline, claims, 0.0, Work::prefill(uncached * (1.0 - left / needed), whole));
    }
}

/// Divides `work` among `claims`, after adding the `left` seconds for which there seemed to be no time.
fn book(request: &mut Request, timeline: &mut Timeline, mut claims: Vec<Claim>, mut left: f64, work: Work) {
    for claim in &mut claims {
        let more = left.min(claim.overlap - claim.seconds).max(0.0);
        claim.seconds += more;
        left -= more;
    }
    let claimed: f64 = claims.iter().map(|claim| claim.seconds).sum();
    for claim in claims.into_iter().filter(|claim| claim.seconds > 0.0) {
        request.book(timeline, claim.slice, work * (claim.seconds / claimed));
    }
}
