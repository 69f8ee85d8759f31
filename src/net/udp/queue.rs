//! A UDP socket's send queue, stored contiguously in one buffer.
//!
//! Consecutive datagrams with the same header and length are sent as one message, which the kernel segments
//! (GSO). The last of them may be shorter, but not empty.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::mem;
use std::net::SocketAddr;
use std::num::NonZeroU16;

use super::ecn::Ecn;
use super::raw::RawSocket;
use super::routes::ReplyRoute;
use super::sys::{MessageArray, Transmit};
use crate::buffer::{ByteQueue, Reusable};
use crate::counters::Counters;
use crate::error::Error;

/// The bytes charged per datagram in addition to its length, so that `limit` also bounds empty datagrams.
const DATAGRAM_OVERHEAD: usize = 64;
/// The largest message that every kernel accepts, allowing for headers. The queue is flushed at this size,
/// while its bytes are still in the CPU cache.
const BYTES_PER_MESSAGE: usize = 65_000;
const DATAGRAMS_PER_MESSAGE: usize = 64;
/// The number of datagrams sent without GSO after a GSO send fails. The cause may be one route's device or
/// MTU, so GSO is then retried.
const GSO_BACKOFF_DATAGRAMS: usize = 1024;

#[derive(Default)]
pub(super) struct DatagramQueue {
    bytes: ByteQueue,
    batches: VecDeque<GsoBatch>,
    /// The datagrams in all of `batches`.
    count: usize,
    limit: usize,
    has_rejected_push: bool,
    gso_backoff_count: usize,
}

/// A datagram's metadata.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct DatagramHeader {
    pub to: Option<SocketAddr>,
    pub route: ReplyRoute,
    pub ecn: Option<Ecn>,
}

/// Consecutive datagrams that can be sent as one GSO message.
#[derive(Clone, Copy)]
struct GsoBatch {
    header: DatagramHeader,
    /// The length of each but the last.
    segment: u16,
    count: u16,
    length: usize,
}

impl GsoBatch {
    #[inline]
    fn can_append(&self, length: u16, header: &DatagramHeader) -> bool {
        (1..=self.segment).contains(&length)
            && self.length == usize::from(self.count) * usize::from(self.segment)
            && usize::from(self.count) < DATAGRAMS_PER_MESSAGE
            && self.length + usize::from(length) <= BYTES_PER_MESSAGE
            && self.header == *header
    }

    /// Splits off the first `count` datagrams, or all if there are fewer.
    fn split_first(&mut self, count: usize) -> Self {
        let count = count.min(self.count.into());
        let length = self.length.min(count * usize::from(self.segment));
        self.count -= count as u16;
        self.length -= length;
        Self { count: count as u16, length, ..*self }
    }
}

impl DatagramQueue {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn cost(&self) -> usize {
        self.bytes.len() + self.count * DATAGRAM_OVERHEAD
    }

    #[inline]
    fn has_capacity_for(&self, length: usize) -> bool {
        self.count == 0 || self.cost() + length + DATAGRAM_OVERHEAD <= self.limit
    }

    /// Whether the queue should be flushed before a datagram of `length` is pushed.
    #[inline]
    pub fn needs_flush_before(&self, length: usize) -> bool {
        self.count >= DATAGRAMS_PER_MESSAGE
            || self.bytes.len() + length > BYTES_PER_MESSAGE
            || !self.has_capacity_for(length)
    }

    #[inline(always)]
    pub fn push(&mut self, data: &[u8], header: DatagramHeader) -> io::Result<()> {
        let length = data.len().try_into().map_err(|_| rustix::io::Errno::MSGSIZE)?;
        if !self.has_capacity_for(data.len()) {
            self.has_rejected_push = true;
            return Err(ErrorKind::WouldBlock.into());
        }
        match self.batches.back_mut() {
            Some(batch) if batch.can_append(length, &header) => {
                batch.count += 1;
                batch.length += data.len();
            }
            _ => self.batches.push_back(GsoBatch { header, segment: length, count: 1, length: data.len() }),
        }
        self.count += 1;
        self.bytes.append(data);
        Ok(())
    }

    /// Whether `push` has returned `WouldBlock` since the last call.
    pub fn take_rejected_flag(&mut self) -> bool {
        mem::take(&mut self.has_rejected_push)
    }

    /// Sends until the queue is empty, or returns the index of the socket whose send buffer is full.
    pub fn send(
        &mut self,
        sockets: &[RawSocket],
        counters: &Counters,
        report: impl Fn(Error),
    ) -> Option<usize> {
        while let Some(&GsoBatch { header: DatagramHeader { to, route, .. }, .. }) = self.batches.front() {
            let socket = &sockets[route.socket()];
            let (messages, counts) =
                self.build_messages(route.socket(), socket.has_gso() && self.gso_backoff_count == 0);
            counters.system_calls.add(1);
            let sent = socket.send(&messages);
            drop(messages);
            match sent {
                Ok(sent) => {
                    let count = counts[..sent].iter().sum();
                    self.gso_backoff_count = self.gso_backoff_count.saturating_sub(count);
                    counters.sends.add(count);
                    counters.bytes_sent.add(self.remove(count));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Some(route.socket()),
                Err(_) if counts[0] > 1 => self.gso_backoff_count = GSO_BACKOFF_DATAGRAMS,
                Err(error) => {
                    let to = to.map_or("the peer".into(), |to| to.to_string());
                    report(Error::io(format_args!("send {} bytes to {to}", self.remove(1)), error));
                }
            }
        }
        None
    }

    /// The messages at the front that are routed through `socket`, and the number of datagrams in each.
    fn build_messages(
        &self,
        socket: usize,
        use_gso: bool,
    ) -> (MessageArray<Transmit<'_>>, MessageArray<usize>) {
        let mut messages = MessageArray::new();
        let mut counts = MessageArray::new();
        let mut rest = self.bytes.as_slice();
        for mut batch in
            self.batches.iter().copied().take_while(|batch| batch.header.route.socket() == socket)
        {
            while batch.count > 0 {
                if messages.is_full() {
                    return (messages, counts);
                }
                let GsoBatch { header: DatagramHeader { to, route, ecn }, segment, count, length } =
                    batch.split_first(if use_gso { usize::MAX } else { 1 });
                let segment = if count > 1 { NonZeroU16::new(segment) } else { None };
                messages.push(Transmit { data: &rest[..length], segment, to, from: route.source(), ecn });
                counts.push(count.into());
                rest = &rest[length..];
            }
        }
        (messages, counts)
    }

    /// Removes the first `count` datagrams, and returns their total length.
    pub fn remove(&mut self, count: usize) -> usize {
        let remaining_count = self.count - count;
        let mut length = 0;
        while self.count > remaining_count {
            let removed = self.batches[0].split_first(self.count - remaining_count);
            self.count -= usize::from(removed.count);
            length += removed.length;
            if self.batches[0].count == 0 {
                self.batches.pop_front();
            }
        }
        self.bytes.consume(length);
        length
    }

    pub fn trim(&mut self) {
        self.bytes.trim();
        if self.bytes.footprint() == 0 {
            self.batches.shrink_to_fit();
        }
    }
}
