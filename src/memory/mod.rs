//! Process-wide accounting of the buffer memory of all loops. `net::pressure` enforces the budget.

mod account;
mod ranges;
mod shared;

pub use account::{MemoryReservation, buffer_budget, buffer_usage, set_buffer_budget};
pub(crate) use account::{
    PressureLevel, is_borrowed_counted, is_pressure_at, limit_read_len, needs_budget_check,
    release_free_pages, total_bytes, update_exemptions, usage_above,
};
pub use shared::SharedReservation;
