//! monoio on io_uring, with a task and a buffer for each connection.

use std::io;
use std::net::SocketAddr;

use anyhow::Result;
use monoio::io::{AsyncReadRent, AsyncWriteRentExt};
use monoio::net::{TcpListener, TcpStream};
use monoio::{IoUringDriver, RuntimeBuilder};

pub fn serve(address: SocketAddr) -> Result<()> {
    RuntimeBuilder::<IoUringDriver>::new().build()?.block_on(async {
        let listener = TcpListener::from_std(super::listen(address)?)?;
        loop {
            monoio::spawn(echo(listener.accept().await?.0));
        }
    })
}

async fn echo(mut stream: TcpStream) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(super::BUFFER_SIZE);
    loop {
        let (read, filled) = stream.read(buffer).await;
        if read? == 0 {
            return Ok(());
        }
        let written;
        (written, buffer) = stream.write_all(filled).await;
        written?;
        buffer.clear();
    }
}
