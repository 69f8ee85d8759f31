//! An application handshake: a connection sends one message and waits for the reply before its first request.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bstr::ByteSlice;

use super::connection::Transport;

/// Replaced by the connection's index, at a fixed width so that a preceding length prefix stays valid.
const INDEX_PLACEHOLDER: &str = "{n}";

#[derive(Debug)]
pub struct Hello {
    message: Vec<u8>,
    /// The reply's terminator. If it is empty, the first read completes the reply.
    reply_end: Vec<u8>,
    connections: AtomicU64,
}

impl Hello {
    pub fn new(message: &[u8], reply_end: &[u8]) -> Self {
        Self { message: message.to_vec(), reply_end: reply_end.to_vec(), connections: AtomicU64::new(0) }
    }

    pub fn wrap_transport(&self, transport: Box<dyn Transport>) -> Box<dyn Transport> {
        let number = format!("{:08}", self.connections.fetch_add(1, Relaxed) + 1);
        let unsent = self.message.replace(INDEX_PLACEHOLDER, number);
        Box::new(HelloTransport {
            transport,
            unsent,
            reply_end: self.reply_end.clone(),
            reply: Some(Vec::new()),
        })
    }
}

struct HelloTransport {
    transport: Box<dyn Transport>,
    unsent: Vec<u8>,
    reply_end: Vec<u8>,
    /// The tail of the partial reply, or `None` once the reply is complete.
    reply: Option<Vec<u8>>,
}

impl Transport for HelloTransport {
    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        self.transport.sockets()
    }

    fn short_read_drains(&self) -> bool {
        self.transport.short_read_drains()
    }

    fn finish_connect(&mut self) -> io::Result<()> {
        let Some(reply) = &mut self.reply else { return Ok(()) };
        self.transport.finish_connect()?;
        while !self.unsent.is_empty() {
            let sent = self.transport.write(&self.unsent)?;
            self.unsent.drain(..sent);
        }
        self.transport.flush()?;
        let mut buffer = [0; 16 << 10];
        loop {
            match self.transport.read(&mut buffer)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                length => reply.extend_from_slice(&buffer[..length]),
            }
            if reply.ends_with(&self.reply_end) {
                self.reply = None;
                return Ok(());
            }
            reply.drain(..reply.len().saturating_sub(self.reply_end.len()));
        }
    }
}

impl Read for HelloTransport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.finish_connect()?;
        self.transport.read(buffer)
    }
}

impl Write for HelloTransport {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.finish_connect()?;
        self.transport.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.finish_connect()?;
        self.transport.flush()
    }
}
