//! Sums by key in bounded memory, however many keys there are.
//!
//! It is an external merge sort. When the sums outgrow their memory, they go to a temporary file as one sorted run.
//! Reading merges the runs, and adds up the parts that one key has in several.

use std::collections::HashMap;
use std::io;

use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::report::Key;
use super::spool::Spool;
use crate::ledger::Amounts;

/// The memory for one set of sums. It holds the 20,000 tenants that a sidecar admits by default.
const MAX_BYTES: usize = 8 << 20;
/// What the hash table and the allocator add to each sum.
const OVERHEAD_BYTES: usize = 80;

/// A sum that can be made in parts.
pub trait Sum: Default + Serialize + DeserializeOwned + 'static {
    fn merge(&mut self, other: &Self);

    /// The memory that it holds outside itself.
    fn heap_bytes(&self) -> usize {
        0
    }
}

impl Sum for Amounts {
    fn merge(&mut self, other: &Self) {
        *self += *other;
    }
}

/// An encoded key and its sum.
type Group<V> = (Box<[u8]>, Box<V>);

pub struct Groups<V> {
    sums: HashMap<Box<[u8]>, Box<V>>,
    bytes: usize,
    max_bytes: usize,
    /// Reused for each key, so that finding its sum allocates nothing.
    key: Vec<u8>,
    /// The runs so far, or the first error in writing one.
    spilled: io::Result<Option<Spool<Group<V>>>>,
}

impl<V: Sum> Default for Groups<V> {
    fn default() -> Self {
        Self::within(MAX_BYTES)
    }
}

impl<V: Sum> Groups<V> {
    fn within(max_bytes: usize) -> Self {
        Self { sums: HashMap::new(), bytes: 0, max_bytes, key: Vec::new(), spilled: Ok(None) }
    }

    /// Lets `add` add to the sum of `key`. If the temporary file fails, `sorted` says so.
    pub fn add<'k>(&mut self, key: impl IntoIterator<Item = Option<&'k str>>, add: impl FnOnce(&mut V)) {
        encode(key, &mut self.key);
        self.add_to_key(add);
    }

    /// Does the same for a key of any type. Such sums are read with `into_serialized`.
    pub fn add_serialized(&mut self, key: &impl Serialize, add: impl FnOnce(&mut V)) {
        self.key.clear();
        match postcard::to_io(key, &mut self.key) {
            Ok(_) => self.add_to_key(add),
            Err(error) => self.spilled = Err(io::Error::other(error)),
        }
    }

    fn add_to_key(&mut self, add: impl FnOnce(&mut V)) {
        let sum = match self.sums.get_mut(&self.key[..]) {
            Some(sum) => sum,
            None => {
                self.bytes += size_of::<V>() + self.key.len() + OVERHEAD_BYTES;
                self.sums.entry(self.key[..].into()).or_default()
            }
        };
        let before = sum.heap_bytes();
        add(sum);
        self.bytes += sum.heap_bytes().saturating_sub(before);
        if self.bytes > self.max_bytes {
            self.spill();
        }
    }

    fn take_run(&mut self) -> impl Iterator<Item = Group<V>> + use<V> {
        self.bytes = 0;
        self.sums.drain().sorted_unstable_by(|one, other| one.0.cmp(&other.0))
    }

    fn spill(&mut self) {
        let run = self.take_run();
        self.spilled = std::mem::replace(&mut self.spilled, Ok(None)).and_then(|runs| {
            let mut runs = runs.unwrap_or_default();
            runs.append(run).map(|()| Some(runs))
        });
    }

    /// Each key with its whole sum, in the order of the keys.
    pub fn sorted(self) -> io::Result<impl Iterator<Item = io::Result<(Key, V)>>> {
        Ok(self.merge_runs()?.map_ok(|(key, sum)| (decode(&key), *sum)))
    }

    /// Each key that `add_serialized` was given with its whole sum, in an order that depends only on the keys.
    pub fn into_serialized<K: DeserializeOwned>(self) -> io::Result<impl Iterator<Item = io::Result<(K, V)>>> {
        let decode = |(key, sum): Group<V>| Ok((postcard::from_bytes(&key).map_err(io::Error::other)?, *sum));
        Ok(self.merge_runs()?.map(move |group| group.and_then(decode)))
    }

    fn merge_runs(mut self) -> io::Result<impl Iterator<Item = io::Result<Group<V>>>> {
        if matches!(self.spilled, Ok(Some(_))) {
            self.spill();
        }
        let mut runs: Vec<Box<dyn Iterator<Item = io::Result<Group<V>>>>> = vec![Box::new(self.take_run().map(Ok))];
        runs.extend(self.spilled?.iter().flat_map(Spool::runs).map(|run| Box::new(run) as _));
        let merged = runs.into_iter().kmerge_by(|one, other| match (one, other) {
            (Ok(one), Ok(other)) => one.0 < other.0,
            _ => one.is_err(),
        });
        Ok(merged.coalesce(|one, other| match (one, other) {
            (Ok((key, mut sum)), Ok((same, part))) if key == same => {
                sum.merge(&part);
                Ok(Ok((key, sum)))
            }
            apart => Err(apart),
        }))
    }
}

/// Writes a key as bytes that sort as it does. Each part ends with 0, and a text starts with 1 and has 1 added to each
/// byte, which cannot overflow in UTF-8.
fn encode<'k>(key: impl IntoIterator<Item = Option<&'k str>>, bytes: &mut Vec<u8>) {
    bytes.clear();
    for part in key {
        if let Some(text) = part {
            bytes.push(1);
            bytes.extend(text.bytes().map(|byte| byte + 1));
        }
        bytes.push(0);
    }
}

fn decode(bytes: &[u8]) -> Key {
    let text = |shifted: &[u8]| String::from_utf8(shifted.iter().map(|byte| byte - 1).collect()).unwrap_or_default();
    bytes.split_inclusive(|byte| *byte == 0).map(|part| part.get(1..part.len() - 1).map(text)).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    impl Sum for u64 {
        fn merge(&mut self, other: &Self) {
            *self += other;
        }
    }

    #[test]
    fn the_sums_and_their_order_are_the_same_in_any_amount_of_memory() {
        for max_bytes in [0, 1000, 20_000, MAX_BYTES] {
            let mut random = fastrand::Rng::with_seed(1);
            let (mut groups, mut expected) = (Groups::<u64>::within(max_bytes), BTreeMap::<Key, u64>::new());
            for amount in 0..2000 {
                let mut part = || {
                    let length = random.usize(..4).checked_sub(1)?;
                    (0..length).map(|_| random.choice(['\0', '\u{1}', 'a', char::MAX])).collect()
                };
                let key: Key = vec![part(), part()];
                groups.add(key.iter().map(Option::as_deref), |sum| *sum += amount);
                assert!(groups.bytes <= max_bytes);
                *expected.entry(key).or_default() += amount;
            }
            let found: Vec<_> = groups.sorted().unwrap().map(Result::unwrap).collect();
            assert_eq!(found, Vec::from_iter(expected), "{max_bytes}");
        }
    }
}
