mod accounting;
mod admin;
mod bench;
mod budget;
mod cli;
mod config;
mod correct;
mod delivery;
mod demo;
mod feed;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod ledger;
mod meter;
mod pricing;
mod protocol;
mod proxy;
mod query_queue;
mod receipt;
mod reporting;
mod sensor;
mod server;
mod signing_keys;
mod telemetry;
mod tenant;
mod units;
mod upstream;
mod warehouse;

pub use cli::run;
