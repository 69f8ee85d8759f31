//! No data is lost under overload, at resource limits or in kernel edge cases. See `docs/reliability.md`.

mod fixtures;
mod process;

mod account;
mod addresses;
mod budget;
mod closing;
mod fallback;
mod host_process;
mod limits;
mod memory;
mod overload;
mod panics;
mod restarts;
mod settings;
mod signals;
mod soak;
mod sockets;
mod waiting;
mod zero_copy;
