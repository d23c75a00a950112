//! The ledger as a serving process sees it. Writes are queued for the writer's thread, so none of them blocks.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::fleet::{Fleet, FleetLookup};
use super::queue::{Queue, TICK};
use super::writer::Writer;
use super::{BudgetUpdates, Consumer, LedgerError, LedgerSettings, Reader, Reading, State, WriteFault};
use crate::config::value::OnFailure;
use crate::query_queue::QueryQueue;
use crate::receipt::{Entry, Posting, Receipt};

/// Whether a receipt would survive a crash.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    Committed,
    /// It is only in memory so far.
    Queued,
}

/// The error that a write was not committed in time, and `on_failure = "refuse"` withholds its response.
#[derive(Debug)]
pub struct Withheld;

/// A write that a response can wait for. The write is retried whether or not anyone waits.
pub struct Commit {
    committed: oneshot::Receiver<()>,
    on_failure: OnFailure,
}

impl Commit {
    pub async fn wait(self) -> Result<Durability, Withheld> {
        match (self.committed.await, self.on_failure) {
            (Ok(()), _) => Ok(Durability::Committed),
            (Err(_), OnFailure::Allow) => Ok(Durability::Queued),
            (Err(_), OnFailure::Refuse) => Err(Withheld),
        }
    }
}

/// A step of the overhead and the readings. It is committed whole, so that a crash neither loses nor doubles a part.
#[derive(Default)]
pub struct OverheadUpdate {
    pub final_postings: Vec<Posting>,
    /// These replace those of the last update, and only a crash makes them final.
    pub open_postings: Vec<Posting>,
    /// In order. Only the last may be open.
    pub readings: Vec<Reading>,
}

pub struct Ledger {
    pub folder: PathBuf,
    pub(super) queue: Mutex<Queue>,
    pub(super) has_work: Condvar,
    pub(super) closing: CancellationToken,
    closed: CancellationToken,
    lookups: QueryQueue,
    /// Apart from the lookups, so that a slow report holds up none.
    reports: QueryQueue,
    fleet: OnceLock<FleetLookup>,
}

impl Ledger {
    /// Opens the ledger and starts its writer. Retention keeps what any of `consumers` has yet to take.
    pub fn open(folder: &Path, settings: LedgerSettings, consumers: Vec<Consumer>) -> Result<Arc<Self>, LedgerError> {
        let writer = Writer::open(folder, settings, consumers)?;
        let ledger = Arc::new(Self {
            folder: folder.to_owned(),
            queue: Mutex::new(Queue::new(settings.on_failure)),
            has_work: Condvar::new(),
            closing: CancellationToken::new(),
            closed: CancellationToken::new(),
            lookups: QueryQueue::default(),
            reports: QueryQueue::default(),
            fleet: OnceLock::new(),
        });
        let shared = Arc::clone(&ledger);
        let thread = std::thread::Builder::new().name("ledger".to_owned()).spawn(move || {
            let _closed = shared.closed.drop_guard_ref();
            writer.run(&shared);
        });
        thread.map_err(|error| LedgerError::Folder(folder.to_owned(), error))?;
        Ok(ledger)
    }

    /// Watches for a hung writer, and ends the waits that are over. Without it, `Commit::wait` has no deadline.
    pub async fn watch(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.queue.lock().tick();
        }
    }

    /// Queues overhead and readings, which no response waits for.
    pub fn update_overhead(&self, update: OverheadUpdate) {
        let entries = |postings: Vec<Posting>| postings.into_iter().map(Arc::new).map(Entry::Posting);
        let mut queue = self.queue.lock();
        entries(update.final_postings).for_each(|entry| _ = queue.push(entry));
        queue.updates.open_postings = Some(entries(update.open_postings).collect());
        update.readings.into_iter().for_each(|reading| queue.push_reading(reading));
        drop(queue);
        self.has_work.notify_one();
    }

    /// Queues a final receipt. If its response is withheld, `if_withheld` changes it before it is written.
    pub fn append_receipt(&self, receipt: Arc<Receipt>, if_withheld: fn(&mut Receipt)) -> Commit {
        self.commit(|queue, answer| {
            let id = receipt.id;
            if queue.push(Entry::Receipt(receipt)) {
                queue.wait(answer, Some((id, if_withheld)));
            }
        })
    }

    /// Queues the state of an unfinished entry for the next commit. After a crash, its last one becomes final.
    pub fn checkpoint(&self, entry: Entry) {
        self.queue.lock().updates.checkpoints.insert(entry.common().id, entry);
    }

    pub fn save_state(&self, state: State, value: String) {
        self.queue.lock().updates.states.insert(state, value);
        self.flush();
    }

    /// Records the sequence number up to which a consumer has accepted or rejected everything.
    pub fn save_cursor(&self, consumer: &Consumer, sequence: u64) {
        self.queue.lock().updates.consumers.cursors.insert(consumer.clone(), sequence);
        self.flush();
    }

    /// Records that a consumer has rejected a record, or has taken it after all.
    pub fn mark_rejected(&self, consumer: &Consumer, sequence: u64, is_rejected: bool) {
        self.queue.lock().updates.consumers.rejected.insert((consumer.clone(), sequence), is_rejected);
    }

    /// Queues budgets' records. They are committed no later than any entry that is queued after them.
    pub fn update_budgets(&self, updates: BudgetUpdates) {
        self.queue.lock().updates.budgets.extend(updates);
    }

    /// Starts a commit of all that is queued.
    pub fn flush(&self) -> Commit {
        self.commit(|queue, answer| queue.wait(answer, None))
    }

    fn commit(&self, enqueue: impl FnOnce(&mut Queue, oneshot::Sender<()>)) -> Commit {
        let ((answer, committed), mut queue) = (oneshot::channel(), self.queue.lock());
        enqueue(&mut queue, answer);
        let on_failure = queue.on_failure;
        drop(queue);
        self.has_work.notify_one();
        Commit { committed, on_failure }
    }

    /// Makes lookups go on in `fleet` when this ledger does not have a receipt.
    pub fn join_fleet(&self, fleet: impl Fleet + 'static) {
        self.fleet.get_or_init(|| FleetLookup::new(fleet));
    }

    /// Looks up a receipt as `Reader::find_receipt` does: in the queue, on disk, and then in the fleet.
    pub async fn find_receipt(
        &self,
        id: String,
        is_wanted: impl Fn(&Receipt) -> bool + Send + 'static,
    ) -> Result<Option<(Arc<Receipt>, Durability)>, LedgerError> {
        let own_id = id.parse().ok();
        let matches = |receipt: &Receipt| own_id == Some(receipt.id) || receipt.span.response_id.as_ref() == Some(&id);
        let queued = self.queue.lock().entries.iter().rev().find_map(|entry| match entry {
            Entry::Receipt(receipt) if matches(receipt) && is_wanted(receipt) => Some(Arc::clone(receipt)),
            _ => None,
        });
        if let Some(receipt) = queued {
            return Ok(Some((receipt, Durability::Queued)));
        }
        let own = move |reader: Reader| Ok((reader.find_receipt(&id, &is_wanted)?, id, is_wanted));
        let found = match (self.read(&self.lookups, own).await?, self.fleet.get()) {
            ((None, id, is_wanted), Some(fleet)) => fleet.run(move |fleet| fleet.find_receipt(&id, &is_wanted)).await?,
            ((found, ..), _) => found,
        };
        Ok(found.map(|receipt| (receipt, Durability::Committed)))
    }

    /// The corrections of a receipt, from the ledger that has it.
    pub async fn corrections_of(&self, id: Uuid) -> Result<Vec<Entry>, LedgerError> {
        let is_queued = self.queue.lock().entries.iter().any(|entry| entry.common().id == id);
        let own = move |reader: Reader| reader.find(id)?.map(|_| reader.corrections_of(id)).transpose();
        match (self.read(&self.lookups, own).await?, self.fleet.get()) {
            (None, Some(fleet)) if !is_queued => fleet.run(move |fleet| fleet.corrections_of(id)).await,
            (found, _) => Ok(found.unwrap_or_default()),
        }
    }

    /// Runs a query that may be slow, after those that came before it.
    pub async fn report<T: Send + 'static>(
        &self,
        query: impl FnOnce(Reader) -> Result<T, LedgerError> + Send + 'static,
    ) -> Result<T, LedgerError> {
        self.read(&self.reports, query).await
    }

    async fn read<T: Send + 'static>(
        &self,
        queue: &QueryQueue,
        query: impl FnOnce(Reader) -> Result<T, LedgerError> + Send + 'static,
    ) -> Result<T, LedgerError> {
        let folder = self.folder.clone();
        queue.run(move || Reader::open(&folder).and_then(query)).await?
    }

    /// The final entries that have not been committed yet.
    pub fn queued(&self) -> Vec<Entry> {
        self.queue.lock().entries.iter().cloned().collect()
    }

    /// How many entries have been committed since it was opened.
    pub fn committed(&self) -> u64 {
        self.queue.lock().committed
    }

    /// How many entries did not fit the queue, and went to the log instead.
    pub fn overflowed(&self) -> usize {
        self.queue.lock().overflowed
    }

    /// Why nothing can be written, while that lasts.
    pub fn fault(&self) -> Option<WriteFault> {
        self.queue.lock().fault.clone()
    }

    pub fn refuses_inference(&self) -> bool {
        let queue = self.queue.lock();
        queue.on_failure == OnFailure::Refuse && queue.fault.is_some()
    }

    /// Makes a last attempt at what is queued, and waits until the writer has released the folder.
    pub async fn close(&self) {
        self.closing.cancel();
        self.flush();
        self.closed.cancelled().await;
    }
}
