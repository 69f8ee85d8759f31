//! What the examples have in common: an address argument, the ready line and one-line errors.

use std::fmt::Display;
use std::process::ExitCode;

use ringloop::{Error, EventLoopGroup};

/// The argument at `position`, counting from 1.
pub fn get_argument(position: usize, default: &str) -> String {
    std::env::args_os().nth(position).map_or(default.into(), |text| text.to_string_lossy().into())
}

/// Runs a server until SIGINT or SIGTERM. `start` returns the address that it listens on.
pub fn serve<A: Display>(start: impl FnOnce(&EventLoopGroup) -> Result<A, Error>) -> ExitCode {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("warn"));
    let result = EventLoopGroup::new().and_then(|group| {
        group.catch_signals()?;
        println!("listening on {} with {}", start(&group)?, group.backend());
        group.run_until_signal()
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
