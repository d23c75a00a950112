mod accounts;
mod accuracy;
mod chaos;
mod recorded;
pub mod scenarios;
pub mod world;
