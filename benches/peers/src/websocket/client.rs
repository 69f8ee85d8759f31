//! A WebSocket client for the load generator. It must use less CPU than any server.
//!
//! Every message has the same size and masking key. Written bytes are sent as an already masked payload, so
//! masking the echo restores them, and only the receive path has to XOR.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use ringloop_load::connection::Transport;

use crate::services::configure_socket;

const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
    Sec-WebSocket-Key: AAECAwQFBgcICQoLDA0ODw==\r\nSec-WebSocket-Version: 13\r\n\r\n";

/// All four bytes of the masking key, so that masking is independent of the offset.
const KEY_BYTE: u8 = 0x5a;
const FINAL_BINARY: u8 = 0x82;
const MASKED: u8 = 0x80;

pub struct WebSocketClient {
    socket: TcpStream,
    sending: FrameCursor,
    receiving: FrameCursor,
}

/// An offset in an infinite sequence of frames with the same header and size.
struct FrameCursor {
    header: Vec<u8>,
    size: usize,
    offset: usize,
}

impl FrameCursor {
    /// Returns the remaining header bytes and payload length of the current frame.
    fn remaining(&self) -> (&[u8], usize) {
        let header = self.header.get(self.offset..).unwrap_or_default();
        (header, self.header.len() + self.size - self.offset - header.len())
    }

    /// Advances by `count` bytes, and returns how many of them were payload.
    fn advance(&mut self, count: usize) -> usize {
        let frame = self.header.len() + self.size;
        let payload_before =
            |offset: usize| offset / frame * self.size + (offset % frame).saturating_sub(self.header.len());
        let payload = payload_before(self.offset + count) - payload_before(self.offset);
        self.offset = (self.offset + count) % frame;
        payload
    }
}

impl WebSocketClient {
    pub fn connect(server: SocketAddr, size: usize, timeout: Duration) -> Result<Self> {
        let mut socket = TcpStream::connect_timeout(&server, timeout)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.write_all(REQUEST)?;
        let mut response = [0; 512];
        let mut length = 0;
        while !response[..length].ends_with(b"\r\n\r\n") {
            let count = socket.read(&mut response[length..])?;
            ensure!(count > 0, "the server closed a connection during the handshake");
            length += count;
        }
        ensure!(
            response.starts_with(b"HTTP/1.1 101"),
            "the handshake response does not start with HTTP/1.1 101"
        );
        let header = match u16::try_from(size) {
            Ok(size @ ..126) => vec![FINAL_BINARY, size as u8],
            Ok(size) => [&[FINAL_BINARY, 126][..], &size.to_be_bytes()].concat(),
            Err(_) => [&[FINAL_BINARY, 127][..], &(size as u64).to_be_bytes()].concat(),
        };
        let mut masked = [&header[..], &[KEY_BYTE; 4]].concat();
        masked[1] |= MASKED;
        let [sending, receiving] = [masked, header].map(|header| FrameCursor { header, size, offset: 0 });
        Ok(Self { socket: configure_socket(socket)?, sending, receiving })
    }
}

impl Transport for WebSocketClient {
    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        self.socket.sockets()
    }

    fn short_read_drains(&self) -> bool {
        false
    }
}

impl Read for WebSocketClient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.socket.read(buffer)?;
            let mut from = 0;
            let mut to = 0;
            while from < length {
                let (header, payload) = self.receiving.remaining();
                let skipped = header.len().min(length - from);
                if buffer[from..][..skipped] != header[..skipped] {
                    return Err(io::Error::other("the reply is not one binary frame of the request's size"));
                }
                let start = from + skipped;
                let end = length.min(from + skipped + payload);
                if start != to {
                    buffer.copy_within(start..end, to);
                }
                to += self.receiving.advance(end - from);
                from = end;
            }
            buffer[..to].iter_mut().for_each(|byte| *byte ^= KEY_BYTE);
            if to > 0 || length == 0 {
                return Ok(to);
            }
        }
    }
}

impl Write for WebSocketClient {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        loop {
            let (header, payload) = self.sending.remaining();
            let (first, rest) = data.split_at(payload.min(data.len()));
            let count = if rest.is_empty() {
                self.socket.write_vectored(&[IoSlice::new(header), IoSlice::new(first)])?
            } else {
                let later_frames =
                    rest.chunks(self.sending.size).flat_map(|chunk| [&self.sending.header, chunk]);
                let slices: Vec<_> =
                    [header, first].into_iter().chain(later_frames).map(IoSlice::new).collect();
                self.socket.write_vectored(&slices)?
            };
            match self.sending.advance(count) {
                0 if count == 0 => return Err(ErrorKind::WriteZero.into()),
                0 => {}
                written => return Ok(written),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
