//! The built binary, on real sockets.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a helper that cannot go on should fail its test")]

mod commands;
mod endings;
mod evasion;
mod receipts;
mod sensors;
mod spans;
mod support;
mod transport;
