//! tokio's current-thread runtime, with a task for each connection.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;

use super::BUFFER_SIZE;

thread_local! {
    static SHARED_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; BUFFER_SIZE]);
}

/// A buffer for each connection, as most tokio servers are written.
pub fn serve_plain(address: SocketAddr) -> Result<()> {
    serve(address, |mut stream| async move {
        let mut buffer = Vec::with_capacity(BUFFER_SIZE);
        while stream.read_buf(&mut buffer).await? > 0 {
            stream.write_all(&buffer).await?;
            buffer.clear();
        }
        Ok(())
    })
}

/// One buffer for all connections.
pub fn serve_lean(address: SocketAddr) -> Result<()> {
    serve(address, |mut stream| async move {
        loop {
            stream.readable().await?;
            match SHARED_BUFFER.with_borrow_mut(|buffer| echo_once(&stream, buffer)) {
                Ok(Some(unsent)) => stream.write_all(&unsent).await?,
                Ok(None) => return Ok(()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    })
}

/// Returns the bytes that were not sent, or `None` at EOF.
fn echo_once(stream: &TcpStream, buffer: &mut [u8]) -> io::Result<Option<Vec<u8>>> {
    let len = stream.try_read(buffer)?;
    if len == 0 {
        return Ok(None);
    }
    if len < buffer.len() {
        // A short read has drained the socket. Clearing the readiness avoids a read that returns
        // `WouldBlock`, as in tokio's `AsyncRead`.
        let _ = stream.try_io(Interest::READABLE, || Err::<(), _>(ErrorKind::WouldBlock.into()));
    }
    let sent = match stream.try_write(&buffer[..len]) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        result => result?,
    };
    Ok(Some(buffer[sent..len].to_vec()))
}

pub fn serve<F>(address: SocketAddr, handle: impl Fn(TcpStream) -> F) -> Result<()>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    serve_on(&mut Builder::new_current_thread(), address, handle)
}

/// The time driver adds overhead even with no timers, so only callers that need it enable it on `runtime`.
pub fn serve_on<F>(runtime: &mut Builder, address: SocketAddr, handle: impl Fn(TcpStream) -> F) -> Result<()>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let listener = super::listen(address)?;
    listener.set_nonblocking(true)?;
    runtime.enable_io().build()?.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        loop {
            tokio::spawn(handle(listener.accept().await?.0));
        }
    })
}
