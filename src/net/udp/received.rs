//! Splits received messages into datagrams, and buffers those that cannot be delivered yet.

use std::collections::VecDeque;
use std::net::SocketAddr;

use super::handler::Datagram;
use super::sys::RecvMeta;
use crate::buffer::ByteQueue;

/// The undelivered part of one message: a datagram, or several that GRO has coalesced.
pub(super) struct ReceivedMessage<'a> {
    /// The index of the socket that received it.
    pub socket: usize,
    pub meta: RecvMeta,
    bytes: &'a [u8],
    is_finished: bool,
}

impl<'a> ReceivedMessage<'a> {
    pub fn new(socket: usize, meta: RecvMeta, buffer: &'a [u8]) -> Self {
        Self { socket, meta, bytes: &buffer[..meta.length.min(buffer.len())], is_finished: false }
    }

    /// Takes the next datagram, truncated to `max_length`. `bound` is the socket's address.
    #[inline]
    pub fn pop(&mut self, bound: SocketAddr, max_length: usize) -> Option<Datagram<'a>> {
        if self.is_finished {
            return None;
        }
        let RecvMeta { length, segment, peer, destination, ecn, time, .. } = self.meta;
        let full_length = segment.map_or(length, |segment| length.min(segment.get().into()));
        let (data, rest) = self.bytes.split_at(full_length.min(self.bytes.len()));
        self.bytes = rest;
        self.meta.length = length - full_length;
        self.is_finished = length == full_length;
        let to = destination.map_or(bound, |ip| SocketAddr::new(ip, bound.port()));
        let data = &data[..data.len().min(max_length)];
        Some(Datagram { data, from: peer?, to, full_length, ecn, received_at: time })
    }
}

/// Messages left undelivered by a pause or by the end of the socket's read budget. They come from one
/// `recvmmsg` call, since the socket is not read while any remain.
#[derive(Default)]
pub(super) struct UndeliveredMessages {
    /// Each message's socket index, metadata and length in `bytes`.
    messages: VecDeque<(usize, RecvMeta, usize)>,
    bytes: ByteQueue,
}

impl UndeliveredMessages {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn push_remainder(&mut self, message: &ReceivedMessage<'_>) {
        if !message.is_finished {
            self.messages.push_back((message.socket, message.meta, message.bytes.len()));
            self.bytes.append(message.bytes);
        }
    }

    /// Passes each message to `deliver` in order, and stops at the first that is not fully consumed.
    pub fn deliver_each(&mut self, mut deliver: impl FnMut(&mut ReceivedMessage<'_>)) {
        while let Some((socket, meta, length)) = self.messages.pop_front() {
            let mut message = ReceivedMessage::new(socket, meta, &self.bytes.as_slice()[..length]);
            deliver(&mut message);
            let meta = message.meta;
            let remaining_len = message.bytes.len();
            let is_finished = message.is_finished;
            self.bytes.consume(length - remaining_len);
            if !is_finished {
                return self.messages.push_front((socket, meta, remaining_len));
            }
        }
        *self = Self::default();
    }
}
