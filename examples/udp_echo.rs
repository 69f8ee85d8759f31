//! Sends every datagram back to its sender.
//!
//! ```text
//! cargo run --release --example udp_echo [ADDRESS]
//! ```

mod support;

use std::process::ExitCode;

use ringloop::{Datagram, DatagramHandler, Udp};

struct Echo;

impl DatagramHandler for Echo {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        // If the send queue is full the reply is dropped, like any lost datagram.
        socket.send_to(datagram.data, datagram.from).ok();
    }
}

fn main() -> ExitCode {
    let address = support::get_argument(1, "127.0.0.1:7000");
    support::serve(|group| Ok(group.bind_udp(address, || Echo)?.local_addr()))
}
