//! Sends a file to each client, then closes. FILE is declared immutable, so it must not be modified meanwhile.
//!
//! ```text
//! cargo run --release --example files ADDR FILE
//! ```

mod support;

use std::fs::File;
use std::io;
use std::process::ExitCode;

use ringloop::{Conn, FileSource, Handler};

struct Download(FileSource);

impl Handler for Download {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        match conn.write_file(self.0.clone(), ..) {
            Ok(()) => conn.close(),
            Err(error) => conn.abort_with_error(error),
        }
    }
}

fn main() -> ExitCode {
    let Some(path) = std::env::args_os().nth(2) else {
        eprintln!("usage: files ADDR FILE, such as: files 127.0.0.1:7000 README.md");
        return ExitCode::from(2);
    };
    support::serve(|group| {
        let add_path = |error| io::Error::other(format!("{}: {error}", path.display()));
        // Check before opening, since opening a FIFO blocks until it has a writer.
        if !std::fs::metadata(&path).map_err(add_path)?.is_file() {
            return Err(add_path(io::Error::other("not a regular file")).into());
        }
        let file = FileSource::immutable(File::open(&path).map_err(add_path)?);
        Ok(group.listen(support::get_argument(1, ""), move || Download(file.clone()))?.local_addr())
    })
}
