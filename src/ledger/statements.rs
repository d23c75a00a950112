//! Stores closed statements. Their content is JSON that only `reporting` reads.

use std::io::{self, Write};

use rusqlite::{MAIN_DB, OptionalExtension};
use uuid::Uuid;

use super::{Editor, LedgerError, Reader};

pub struct StoredStatement {
    pub number: u32,
    pub id: Uuid,
    /// The small part, which every statement reads.
    pub heading: String,
    pub body: String,
}

impl Reader {
    pub fn statement_headings(&self) -> Result<Vec<String>, LedgerError> {
        if !self.is_auditable()? {
            return Ok(Vec::new());
        }
        let mut select = self.connection.prepare("SELECT heading FROM statements ORDER BY number")?;
        Ok(select.query_map((), |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    /// Copies a statement's body in pieces, since it can be of any size. Returns whether the ledger has it.
    pub fn copy_statement_body(&self, id: Uuid, out: &mut dyn Write) -> Result<bool, LedgerError> {
        if !self.is_auditable()? {
            return Ok(false);
        }
        let sql = "SELECT rowid FROM statements WHERE id = ?";
        let Some(row) = self.connection.query_row(sql, [id.as_bytes()], |row| row.get(0)).optional()? else {
            return Ok(false);
        };
        let mut body = self.connection.blob_open(MAIN_DB, "statements", "body", row, true)?;
        io::copy(&mut body, out).map(|_| true).map_err(LedgerError::Temporary)
    }

    /// Stores a statement unless the ledger has it already. It fails if another has its number.
    pub fn save_statement(&self, statement: &StoredStatement) -> Result<(), LedgerError> {
        Editor::open(&self.folder)?.save_statement(statement)
    }
}
