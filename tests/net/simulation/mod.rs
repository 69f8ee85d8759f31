//! Seeded random runs of the connection core. `RINGLOOP_SEEDS=100000` runs more of them.

mod backends;
mod invariants;
mod pairs;
mod random_handler;
mod scripted;
mod slow_peers;
mod state;
