//! Stores and reads closed statements. Their content is JSON that only `reporting` reads.

use std::io::{BufWriter, Write};

use tokio_postgres::Transaction;
use uuid::Uuid;

use super::values::{Text, text, uuid};
use super::{LedgerCopy, Result, WarehouseError};
use crate::ledger::{LedgerError, StoredStatement};

/// Stores a statement for a ledger that may have it already. Returns false if another of the ledger's has its number.
pub async fn store(transaction: &Transaction<'_>, ledger: i32, statement: &StoredStatement) -> Result<bool> {
    let (number, id) = (i64::from(statement.number), uuid(statement.id));
    if transaction.query_opt("SELECT FROM statements WHERE id = $1", &[&id]).await?.is_none() {
        let sql = "INSERT INTO statements VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
        transaction.execute(sql, &[&id, &text(&statement.heading), &text(&statement.body)]).await?;
    }
    // Setting the number to itself makes the statement return the row that is there.
    let sql = "INSERT INTO ledger_statements VALUES ($1, $2, $3)
               ON CONFLICT (ledger, number) DO UPDATE SET number = $2 RETURNING id = $3";
    Ok(transaction.query_one(sql, &[&ledger, &number, &id]).await?.try_get(0)?)
}

impl LedgerCopy {
    pub fn statement_headings(&self) -> Result<Vec<String>> {
        let sql = "SELECT heading FROM ledger_statements JOIN statements USING (id) WHERE ledger = $1 ORDER BY number";
        self.session.query(sql, &[&self.id])?.iter().map(|row| Ok(row.try_get::<_, Text>(0)?.0)).collect()
    }

    /// Copies a statement's body in pieces, since it can be of any size. Returns whether the ledger has it.
    pub fn copy_statement_body(&self, id: Uuid, out: &mut dyn Write) -> std::result::Result<bool, LedgerError> {
        // Any JSON that is long has many of these, and no escape of `Text` has one.
        const SEPARATOR: &str = "]";
        let sql = "SELECT string_to_table(body, $3) FROM ledger_statements JOIN statements USING (id)
                   WHERE ledger = $1 AND id = $2";
        let (mut out, mut separator) = (BufWriter::new(out), "");
        for page in self.session.pages(sql, &[&self.id, &uuid(id), &SEPARATOR])? {
            for row in page? {
                let Text(piece) = row.try_get(0).map_err(WarehouseError::from)?;
                write!(out, "{separator}{piece}").map_err(LedgerError::Temporary)?;
                separator = SEPARATOR;
            }
        }
        out.flush().map(|()| !separator.is_empty()).map_err(LedgerError::Temporary)
    }

    /// Stores a statement unless the ledger has it already. It fails if another has its number.
    pub fn save_statement(&self, statement: &StoredStatement) -> Result<()> {
        self.session.write(async |transaction| match store(transaction, self.id, statement).await? {
            true => Ok(()),
            false => Err(WarehouseError::OtherStatement(self.instance.clone(), statement.number)),
        })
    }
}
