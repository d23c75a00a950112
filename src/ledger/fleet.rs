//! The other instances' ledgers, in which a serving process looks for a receipt that its own does not have.

use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::LedgerError;
use crate::query_queue::QueryQueue;
use crate::receipt::{Entry, Receipt};

/// The longest that a client waits for a lookup, its turn included.
const TIMEOUT: Duration = Duration::from_secs(3);

/// A place that has a whole fleet's ledgers. Its calls block.
pub trait Fleet: Send + Sync {
    /// Returns None while it has none. Each later step must give up after `limit`.
    fn open(&self, limit: Duration) -> Result<Option<Box<dyn FleetReader>>, LedgerError>;
}

/// Answers for a fleet as `Reader` does for one ledger.
pub trait FleetReader {
    fn find_receipt(&self, id: &str, is_wanted: &dyn Fn(&Receipt) -> bool)
    -> Result<Option<Arc<Receipt>>, LedgerError>;

    fn corrections_of(&self, id: Uuid) -> Result<Vec<Entry>, LedgerError>;
}

/// Runs lookups in a fleet one at a time, so that they take one thread and one connection however many clients ask.
pub struct FleetLookup {
    fleet: Arc<dyn Fleet>,
    queue: QueryQueue,
}

impl FleetLookup {
    pub fn new(fleet: impl Fleet + 'static) -> Self {
        Self { fleet: Arc::new(fleet), queue: QueryQueue::default() }
    }

    pub async fn run<T: Default + Send + 'static>(
        &self,
        query: impl FnOnce(&dyn FleetReader) -> Result<T, LedgerError> + Send + 'static,
    ) -> Result<T, LedgerError> {
        let fleet = Arc::clone(&self.fleet);
        let lookup = move || fleet.open(TIMEOUT)?.map_or_else(|| Ok(T::default()), |reader| query(&*reader));
        tokio::time::timeout(TIMEOUT, self.queue.run(lookup))
            .await
            .map_err(|_| LedgerError::FleetTimeout(TIMEOUT))??
    }
}
