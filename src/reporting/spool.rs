//! A list of any length in bounded memory.

use std::cell::RefCell;
use std::fmt;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::marker::PhantomData;
use std::rc::Rc;

use itertools::Itertools;
use serde::de::{self, DeserializeOwned, SeqAccess, Visitor};
use serde::ser::{self, SerializeSeq};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tempfile::SpooledTempFile;

use crate::ledger::LedgerError;

/// Up to this size, a spooled file never reaches the disk.
pub const MAX_BYTES_IN_MEMORY: usize = 1 << 20;

/// A list that is appended to in runs and read in order, and that moves to a temporary file when it grows.
///
/// Each item is stored as its length and then its bytes by postcard. To serde, the whole is an ordinary sequence.
pub struct Spool<T> {
    file: Rc<RefCell<SpooledTempFile>>,
    /// Where each run starts, and how many items it has.
    runs: Vec<(u64, usize)>,
    item: PhantomData<T>,
}

impl<T> Default for Spool<T> {
    fn default() -> Self {
        let file = Rc::new(RefCell::new(SpooledTempFile::new(MAX_BYTES_IN_MEMORY)));
        Self { file, runs: Vec::new(), item: PhantomData }
    }
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    /// Adds a run, which must not be read from this same list.
    pub fn append(&mut self, run: impl Iterator<Item = T>) -> io::Result<()> {
        let mut file = self.file.borrow_mut();
        let (start, mut count) = (file.seek(SeekFrom::End(0))?, 0);
        let mut out = BufWriter::new(&mut *file);
        for item in run {
            let bytes = postcard::to_stdvec(&item).map_err(io::Error::other)?;
            out.write_all(&bytes.len().to_ne_bytes())?;
            out.write_all(&bytes)?;
            count += 1;
        }
        self.runs.push((start, count));
        out.flush()
    }

    /// Reads each run apart, so that they can be merged.
    pub fn runs(&self) -> impl Iterator<Item = impl Iterator<Item = io::Result<T>> + use<T>> {
        self.runs.iter().map(|&(position, count)| {
            let (mut input, mut bytes) = (BufReader::new(ReadAt { file: Rc::clone(&self.file), position }), Vec::new());
            (0..count).map(move |_| {
                let mut length = [0; size_of::<usize>()];
                input.read_exact(&mut length)?;
                bytes.resize(usize::from_ne_bytes(length), 0);
                input.read_exact(&mut bytes)?;
                postcard::from_bytes(&bytes).map_err(io::Error::other)
            })
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = io::Result<T>> {
        self.runs().flatten()
    }
}

impl<T: Serialize + DeserializeOwned> Serialize for Spool<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut sequence = serializer.serialize_seq(Some(self.runs.iter().map(|(_, count)| count).sum()))?;
        for item in self.iter() {
            sequence.serialize_element(&item.map_err(LedgerError::Temporary).map_err(ser::Error::custom)?)?;
        }
        sequence.end()
    }
}

impl<'de, T: Serialize + DeserializeOwned> Deserialize<'de> for Spool<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de, T: Serialize + DeserializeOwned> Visitor<'de> for Spool<T> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sequence: A) -> Result<Self, A::Error> {
        let items = std::iter::from_fn(|| sequence.next_element().transpose());
        items.process_results(|run| self.append(run))?.map_err(LedgerError::Temporary).map_err(de::Error::custom)?;
        Ok(self)
    }
}

/// Reads a shared file from a position of its own.
struct ReadAt {
    file: Rc<RefCell<SpooledTempFile>>,
    position: u64,
}

impl Read for ReadAt {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = self.file.borrow_mut();
        file.seek(SeekFrom::Start(self.position))?;
        file.read(buffer).inspect(|count| self.position += *count as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_and_serialises_as_a_vector_does_in_memory_and_on_disk() {
        for length in [0, 10, 100_000] {
            let (items, mut spool) =
                ((0..length).map(|number| format!("item {number}")).collect_vec(), Spool::default());
            items.chunks(length / 3 + 1).for_each(|run| spool.append(run.iter().cloned()).unwrap());
            assert_eq!(spool.file.borrow().is_rolled(), length > 10);
            let json = serde_json::to_string(&spool).unwrap();
            assert_eq!(json, serde_json::to_string(&items).unwrap());
            let parsed: Spool<String> = serde_json::from_str(&json).unwrap();
            assert_eq!(parsed.iter().map(Result::unwrap).collect_vec(), items);
        }
    }
}
