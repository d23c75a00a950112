//! Closed statements: their stored form, and what has changed in their months since.
//!
//! A closed statement stores its month's sums. When a closed month changes, the next statement to be closed stores
//! that month's sums too, as they were last billed and as they are now, and shows the difference.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Seek};

use itertools::Itertools;
use jiff::Timestamp;
use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;
use uuid::Uuid;

use super::gather::gather;
use super::totals::{Basis, Detail, MonthTotals};
use super::{Parties, StatementError};
use crate::ledger::{LedgerError, StoredStatement, Version};
use crate::reporting::source::Source;
use crate::reporting::spool::MAX_BYTES_IN_MEMORY;

/// What a closed statement is, and what it has billed. It is small, since every later statement reads it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Heading {
    pub id: Uuid,
    pub number: u32,
    pub closed_at: Timestamp,
    pub basis: Basis,
    /// For this statement and each that it corrects, by id: the version of each ledger, by identity, that was billed.
    billed: BTreeMap<Uuid, BTreeMap<String, Version>>,
}

/// A closed month's sums, before and after some corrections or late entries.
#[derive(Serialize, Deserialize)]
pub struct Revision {
    /// The id and the number of the month's own statement.
    statement: Uuid,
    pub number: u32,
    pub before: MonthTotals,
    pub after: MonthTotals,
}

/// All that a statement is rendered from.
#[derive(Serialize, Deserialize)]
pub struct Content {
    pub parties: Parties,
    pub totals: MonthTotals,
    pub revisions: Vec<Revision>,
}

/// The closed statements that some ledgers hold.
pub struct Archive<'a> {
    sources: &'a [Source],
    /// In order of their numbers.
    headings: Vec<Heading>,
}

impl<'a> Archive<'a> {
    pub fn read(sources: &'a [Source]) -> Result<Self, StatementError> {
        // The ledgers of a fleet hold the same ones, so each is parsed once.
        let mut texts = BTreeSet::new();
        for source in sources {
            texts.extend(source.statement_headings()?);
        }
        let mut headings: Vec<Heading> = texts.iter().map(|json| serde_json::from_str(json)).try_collect()?;
        headings.sort_by_key(|heading| (heading.number, heading.id));
        Ok(Self { sources, headings })
    }

    pub fn of_month(&self, month: Date) -> impl DoubleEndedIterator<Item = &Heading> {
        self.headings.iter().filter(move |heading| heading.basis.month == month)
    }

    pub fn content(&self, id: Uuid) -> Result<Content, StatementError> {
        let mut body = SpooledTempFile::new(MAX_BYTES_IN_MEMORY);
        for source in self.sources {
            if source.copy_statement_body(id, &mut body)? {
                break;
            }
        }
        body.rewind().map_err(LedgerError::Temporary)?;
        Ok(serde_json::from_reader(BufReader::new(body))?)
    }

    /// Returns the changes in earlier closed months that no closed statement has billed.
    pub fn unbilled_revisions(&self, basis: &Basis) -> Result<Vec<Revision>, StatementError> {
        let is_earlier =
            |closed: &&Heading| closed.basis.month < basis.month && closed.basis.currency == basis.currency;
        self.headings.iter().filter(is_earlier).filter_map(|closed| self.revision(closed).transpose()).collect()
    }

    fn revision(&self, closed: &Heading) -> Result<Option<Revision>, StatementError> {
        let Some((last, versions)) = self.last_billed(closed) else { return Ok(None) };
        let (mut sources, mut has_changed) = (Vec::new(), false);
        for source in self.sources {
            let (identity, period) = (source.identity()?, closed.basis.period.clone());
            let version = versions.get(&identity);
            if version.is_some() || self.takes_late_ledger(closed, &identity) {
                let is_changed = source.has_changed(period, version.copied().unwrap_or_default())?;
                has_changed |= is_changed;
                sources.extend((is_changed || version.is_some()).then_some(source));
            }
        }
        if !has_changed {
            return Ok(None);
        }
        let Content { totals, revisions, .. } = self.content(last.id)?;
        let before =
            revisions.into_iter().find(|revision| revision.statement == closed.id).map_or(totals, |one| one.after);
        let mut after = gather(sources, &closed.basis, Detail::All)?;
        after.keep_absent_ledgers(&before).map_err(LedgerError::Temporary)?;
        Ok(Some(Revision { statement: closed.id, number: closed.number, before, after }))
    }

    /// The last statement that billed `closed`'s month, and the versions of the ledgers that it billed.
    fn last_billed(&self, closed: &Heading) -> Option<(&Heading, &BTreeMap<String, Version>)> {
        self.headings.iter().rev().find_map(|heading| Some((heading, heading.billed.get(&closed.id)?)))
    }

    /// Whether a ledger that `closed` has not billed is late for it. Where ledgers were closed apart, each stays with
    /// its own statement of that month, and one that none has billed goes with the first.
    fn takes_late_ledger(&self, closed: &Heading, identity: &str) -> bool {
        let same = || self.of_month(closed.basis.month).filter(|other| other.basis.currency == closed.basis.currency);
        let has_billed = |other| self.last_billed(other).is_some_and(|(_, versions)| versions.contains_key(identity));
        !same().any(has_billed) && same().next().is_some_and(|first| first.id == closed.id)
    }

    /// Gives a statement the next number, and stores it.
    pub fn close(&self, content: &Content, now: Timestamp) -> Result<Heading, StatementError> {
        let versions = |totals: &MonthTotals| {
            totals.ledgers.iter().map(|ledger| (ledger.identity.clone(), ledger.version)).collect()
        };
        let id = Uuid::now_v7();
        let revised = content.revisions.iter().map(|revision| (revision.statement, versions(&revision.after)));
        let heading = Heading {
            id,
            number: self.headings.last().map_or(1, |last| last.number.saturating_add(1)),
            closed_at: now,
            basis: content.totals.basis.clone(),
            billed: revised.chain([(id, versions(&content.totals))]).collect(),
        };
        self.save(&heading, content)?;
        Ok(heading)
    }

    /// Stores a statement in each ledger that it covers and that lacks it, as after a close that was cut off.
    pub fn save(&self, heading: &Heading, content: &Content) -> Result<(), StatementError> {
        let (json, body) = (serde_json::to_string(heading)?, serde_json::to_string(content)?);
        let stored = StoredStatement { number: heading.number, id: heading.id, heading: json, body };
        // In one order everywhere, so that of two closes at once, the later fails before it has stored anything.
        let identified: Vec<_> =
            self.sources.iter().map(|source| source.identity().map(|id| (id, source))).try_collect()?;
        for (identity, source) in identified.into_iter().sorted_by(|one, other| one.0.cmp(&other.0)) {
            if heading.billed.values().any(|versions| versions.contains_key(&identity)) {
                source.save_statement(&stored)?;
            }
        }
        Ok(())
    }
}
