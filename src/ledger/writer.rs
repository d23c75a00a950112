//! The one thread that writes. Whatever arrives during a commit shares the next.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::rows::{Decoder, insert_posting, insert_receipt, write_state};
use super::{LedgerError, Posting, State, file_in, schema};
use crate::receipt::Receipt;

const RETRY: Duration = Duration::from_millis(500);

enum Record {
    Receipt(Arc<Receipt>),
    Posting(Posting),
    State(State, String),
}

enum Command {
    Write(Record, Option<oneshot::Sender<()>>),
    Find(Uuid, oneshot::Sender<Option<Receipt>>),
    Close(oneshot::Sender<usize>),
}

/// Resolves when a receipt is in the ledger, or when the ledger has failed and will retry it.
pub struct Commit(oneshot::Receiver<()>);

impl Commit {
    pub async fn wait(self) {
        self.0.await.ok();
    }
}

#[derive(Clone)]
pub struct Ledger {
    commands: Sender<Command>,
    is_failing: Arc<AtomicBool>,
}

impl Ledger {
    pub fn open(folder: &Path) -> Result<Self, LedgerError> {
        let unusable = |error| LedgerError::Folder(folder.to_owned(), error);
        fs::create_dir_all(folder).map_err(unusable)?;
        let lock = File::create(folder.join("serve.lock")).map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => LedgerError::InUse(folder.to_owned()),
            TryLockError::Error(error) => unusable(error),
        })?;

        let mut connection = Connection::open(file_in(folder))?;
        schema::migrate(&mut connection)?;
        // A commit survives the process at once, and a power cut from the next checkpoint on.
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;

        let ((commands, inbox), is_failing) = (channel(), Arc::new(AtomicBool::new(false)));
        let writer = Writer { connection, unwritten: Vec::new(), is_failing: Arc::clone(&is_failing), _lock: lock };
        std::thread::Builder::new().name("ledger".to_owned()).spawn(move || writer.run(&inbox)).map_err(unusable)?;
        Ok(Self { commands, is_failing })
    }

    pub fn record(&self, receipt: Arc<Receipt>) -> Commit {
        let (done, commit) = oneshot::channel();
        self.commands.send(Command::Write(Record::Receipt(receipt), Some(done))).ok();
        Commit(commit)
    }

    pub fn post(&self, posting: Posting) {
        self.commands.send(Command::Write(Record::Posting(posting), None)).ok();
    }

    pub fn keep(&self, state: State, value: String) {
        self.commands.send(Command::Write(Record::State(state, value), None)).ok();
    }

    /// It sees every receipt that was recorded before the call.
    pub async fn find(&self, id: Uuid) -> Option<Receipt> {
        let (answer, found) = oneshot::channel();
        self.commands.send(Command::Find(id, answer)).ok()?;
        found.await.ok().flatten()
    }

    /// Waits until all that was sent before has been written, or has failed to be.
    pub async fn flush(&self) {
        self.find(Uuid::nil()).await;
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Ordering::Relaxed)
    }

    /// Returns how many records could not be written.
    pub async fn close(&self) -> usize {
        let (answer, lost) = oneshot::channel();
        self.commands.send(Command::Close(answer)).ok();
        lost.await.unwrap_or_default()
    }
}

struct Writer {
    connection: Connection,
    unwritten: Vec<Record>,
    is_failing: Arc<AtomicBool>,
    _lock: File,
}

impl Writer {
    fn run(mut self, inbox: &Receiver<Command>) {
        loop {
            let first = match inbox.recv_timeout(if self.unwritten.is_empty() { Duration::MAX } else { RETRY }) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let (mut waiting, mut finds, mut close) = (Vec::new(), Vec::new(), None);
            for command in first.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Write(record, done) => {
                        self.unwritten.push(record);
                        waiting.extend(done);
                    }
                    Command::Find(id, answer) => finds.push((id, answer)),
                    Command::Close(answer) => close = Some(answer),
                }
            }
            self.commit();
            drop(waiting);
            for (id, answer) in finds {
                answer.send(self.find(id)).ok();
            }
            if let Some(answer) = close {
                let lost = self.give_up();
                answer.send(lost).ok();
                return;
            }
        }
    }

    fn commit(&mut self) {
        if self.unwritten.is_empty() {
            return;
        }
        let result = self.write();
        match (&result, self.is_failing.swap(result.is_err(), Ordering::Relaxed)) {
            (Err(error), false) => {
                tracing::error!("cannot write the ledger, so inference is refused until there is room: {error}")
            }
            (Ok(()), true) => tracing::info!("the ledger can be written again"),
            _ => {}
        }
        if result.is_ok() {
            self.unwritten.clear();
        }
    }

    fn write(&mut self) -> rusqlite::Result<()> {
        let transaction = self.connection.transaction()?;
        for record in &self.unwritten {
            match record {
                Record::Receipt(receipt) => insert_receipt(&transaction, receipt)?,
                Record::Posting(posting) => insert_posting(&transaction, posting)?,
                Record::State(state, value) => write_state(&transaction, *state, value)?,
            }
        }
        transaction.commit()
    }

    fn find(&self, id: Uuid) -> Option<Receipt> {
        let found = self.connection.query_row("SELECT * FROM receipts WHERE id = ?", [id.as_bytes()], |row| {
            Decoder::new(&self.connection).receipt(row)
        });
        let found = found.optional().inspect_err(|error| tracing::error!("cannot read receipt {id}: {error}"));
        found.ok().flatten().map(|receipt| Receipt { sequence: None, ..receipt })
    }

    /// The log is the last place where a receipt can be kept.
    fn give_up(self) -> usize {
        for record in &self.unwritten {
            if let Record::Receipt(receipt) = record {
                tracing::error!("not in the ledger: {}", receipt.to_json());
            }
        }
        self.unwritten.len()
    }
}
