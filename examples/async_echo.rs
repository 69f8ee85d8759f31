//! Sends every byte back, with a task for each connection.
//!
//! ```text
//! cargo run --release --features async --example async_echo [ADDRESS]
//! ```

mod support;

use std::io;
use std::process::ExitCode;

use ringloop::asynchronous::{AsyncBufReadExt, AsyncWriteExt, Stream};

async fn echo(mut stream: Stream) -> io::Result<()> {
    let (reader, writer) = stream.split_mut();
    loop {
        // This borrows the loop's buffer, so an idle connection holds none.
        let data = reader.fill_buf().await?;
        if data.is_empty() {
            return Ok(());
        }
        let written = writer.write(data).await?;
        reader.consume(written);
    }
}

fn main() -> ExitCode {
    let address = support::get_argument(1, "127.0.0.1:7000");
    support::serve(|group| Ok(group.listen_async(address, echo)?.local_addr()))
}
