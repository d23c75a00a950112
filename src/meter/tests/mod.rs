pub mod scenarios;
pub mod world;
