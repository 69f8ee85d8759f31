//! Sends every byte back.
//!
//! ```text
//! cargo run --release --example echo [ADDRESS]
//! ```

mod support;

use std::process::ExitCode;

use ringloop::{Conn, Handler};

struct Echo;

impl Handler for Echo {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(data);
        data.len()
    }
}

fn main() -> ExitCode {
    let address = support::get_argument(1, "127.0.0.1:7000");
    support::serve(|group| Ok(group.listen(address, || Echo)?.local_addr()))
}
