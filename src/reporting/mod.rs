//! Turns the ledger into reports, statements, cost plans and exports.

pub mod audit;
pub mod corrections;
pub mod document;
pub mod explanation;
pub mod export;
mod groups;
pub mod output;
pub mod plan;
pub mod rates;
pub mod report;
pub mod source;
mod spool;
pub mod statement;
