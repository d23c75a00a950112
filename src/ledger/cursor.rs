//! Where each named export has got to. Each is a file beside the ledger, since only `serve` writes the ledger.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::LedgerError;

const FOLDER: &str = "exports";

#[derive(Clone, Debug)]
pub struct CursorName(String);

impl std::str::FromStr for CursorName {
    type Err = &'static str;
    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        let is_usable = (1..=64).contains(&typed.len()) && typed.chars().all(is_plain);
        is_usable.then(|| Self(typed.to_ascii_lowercase())).ok_or("use up to 64 letters, digits, - and _")
    }
}

pub struct Cursor(PathBuf);

impl Cursor {
    pub fn named(folder: &Path, name: &CursorName) -> Self {
        Self(folder.join(FOLDER).join(&name.0))
    }

    /// The place of each named export of the ledger in `folder`.
    pub(super) fn all(folder: &Path) -> Result<Vec<u64>, LedgerError> {
        let cursors = Self(folder.join(FOLDER));
        let files = match fs::read_dir(&cursors.0).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            listed => listed.map_err(|error| cursors.failed(error))?,
        };
        let names = files.into_iter().filter_map(|file| file.file_name().to_str()?.parse().ok());
        names.map(|name| Self::named(folder, &name).read()).collect()
    }

    pub fn read(&self) -> Result<u64, LedgerError> {
        match fs::read_to_string(&self.0) {
            Ok(text) => {
                text.trim().parse().map_err(|_| self.failed("it holds no sequence number; correct or delete it"))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
            Err(error) => Err(self.failed(error)),
        }
    }

    pub fn write(&self, sequence: u64) -> Result<(), LedgerError> {
        let draft = self.0.with_extension("draft");
        let replace = || {
            fs::create_dir_all(self.0.with_file_name(""))?;
            let mut file = fs::File::create(&draft)?;
            writeln!(file, "{sequence}")?;
            file.sync_all()?;
            fs::rename(&draft, &self.0)
        };
        replace().map_err(|error| self.failed(error))
    }

    fn failed(&self, reason: impl ToString) -> LedgerError {
        LedgerError::Cursor(self.0.clone(), reason.to_string())
    }
}
