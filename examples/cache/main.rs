//! A cache that speaks the Redis protocol: PING, ECHO, GET, SET with EX or PX, DEL, SUBSCRIBE,
//! UNSUBSCRIBE, PUBLISH and QUIT.
//!
//! ```text
//! cargo run --release --example cache [ADDRESS]
//! redis-cli SET greeting hello EX 60
//! ```

mod client;
mod resp;
mod store;
#[path = "../support/mod.rs"]
mod support;

use std::process::ExitCode;
use std::sync::Arc;

use client::Client;
use store::{SWEEP_PERIOD, Store};

fn main() -> ExitCode {
    let address = support::get_argument(1, "127.0.0.1:6379");
    support::serve(|group| {
        let store = Arc::new(Store::default());
        let sweep_store = store.clone();
        group.next().schedule_with_fixed_delay(SWEEP_PERIOD, SWEEP_PERIOD, move || sweep_store.sweep())?;
        Ok(group.listen_with(address, Client::options(), move || Client::new(store.clone()))?.local_addr())
    })
}
