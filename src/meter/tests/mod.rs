mod accounts;
mod accuracy;
mod chaos;
pub mod scenarios;
pub mod world;
