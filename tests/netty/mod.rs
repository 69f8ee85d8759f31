//! Plays scenarios in the format of `docs/scenarios.md`.

pub mod player;
mod quirks;
mod script;
