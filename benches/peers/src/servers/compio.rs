//! compio on io_uring, with a task and a buffer for each connection.

use std::io;
use std::net::SocketAddr;

use anyhow::Result;
use compio::BufResult;
use compio::io::{AsyncRead, AsyncWriteExt};
use compio::net::{TcpListener, TcpStream};
use compio::runtime::{self, Runtime};

pub fn serve(address: SocketAddr) -> Result<()> {
    Runtime::new()?.block_on(async {
        let listener = TcpListener::from_std(super::listen(address)?)?;
        loop {
            runtime::spawn(echo(listener.accept().await?.0)).detach();
        }
    })
}

async fn echo(mut stream: TcpStream) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(super::BUFFER_SIZE);
    loop {
        let BufResult(read, filled) = stream.read(buffer).await;
        if read? == 0 {
            return Ok(());
        }
        let written;
        BufResult(written, buffer) = stream.write_all(filled).await;
        written?;
        buffer.clear();
    }
}
