//! Keeps the parsing of a large body from holding up other clients' tokens.

use tokio::sync::Semaphore;

/// More than this is parsed on another thread.
const PARSED_IN_PLACE: usize = 256 << 10;
/// Each such job can take a few times the largest body, which `Room` does not count.
static ASIDE: Semaphore = Semaphore::const_new(2);

pub async fn in_place_or_aside<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    if bytes <= PARSED_IN_PLACE {
        return Some(work());
    }
    let turn = ASIDE.acquire().await.ok()?;
    tokio::task::spawn_blocking(move || (work(), turn).0).await.ok()
}
