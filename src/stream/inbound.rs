//! The sink for a layer's decoded input.

use std::net::SocketAddr;
use std::{fmt, io};

use super::message::MessageKind;
use crate::buffer::ByteQueue;

/// The results of `decode` other than bytes. Each except `addresses` stops the decode loop.
#[derive(Default)]
pub(super) struct DecodeSignals {
    pub message: Option<MessageKind>,
    pub has_ended: bool,
    pub is_removed: bool,
    pub addresses: Option<Addresses>,
}

impl DecodeSignals {
    pub fn stops_decoding(&self) -> bool {
        self.message.is_some() || self.has_ended || self.is_removed
    }
}

/// The endpoint addresses that a layer reports.
#[derive(Clone, Copy)]
pub(crate) struct Addresses {
    pub peer: SocketAddr,
    pub local: SocketAddr,
}

/// The sink through which a [`Layer`](super::Layer) writes to the layer above it, or to the handler. It implements
/// [`io::Write`].
pub struct Inbound<'a> {
    bytes: &'a mut ByteQueue,
    max_input: usize,
    pub(super) signals: DecodeSignals,
}

impl<'a> Inbound<'a> {
    pub(super) fn new(bytes: &'a mut ByteQueue, max_input: usize) -> Self {
        Self { bytes, max_input, signals: DecodeSignals::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Appends `data` to the decoded input.
    #[inline]
    pub fn write(&mut self, data: &[u8]) {
        self.bytes.append(data);
    }

    /// Appends `data`, and returns the copy for modification in place.
    #[inline]
    pub fn write_mut(&mut self, data: &[u8]) -> &mut [u8] {
        self.bytes.append(data);
        self.bytes.last_mut(data.len())
    }

    /// Ends a message, which consists of everything written since the previous one. A layer that [keeps
    /// messages](super::Layer::keeps_messages) calls this last in `decode`.
    ///
    /// # Panics
    /// If this call of `decode` has ended a message already.
    #[inline]
    pub fn end_message(&mut self, kind: MessageKind) {
        let previous = self.signals.message.replace(kind);
        assert!(previous.is_none(), "Inbound::end_message called twice in one call of Layer::decode");
    }

    /// Signals that the peer has ended its stream. Nothing more is decoded, and `on_eof` follows.
    pub fn end(&mut self) {
        self.signals.has_ended = true;
    }

    /// Removes this layer from the stack when `decode` returns. Bytes then pass unchanged in both directions,
    /// starting with those that it has not consumed.
    pub fn remove_layer(&mut self) {
        self.signals.is_removed = true;
    }

    /// Sets what [`Conn::peer_addr`](crate::Conn::peer_addr) and `local_addr` return.
    pub fn set_addresses(&mut self, peer: SocketAddr, local: SocketAddr) {
        self.signals.addresses = Some(Addresses { peer, local });
    }

    /// The connection's [`max_input`](crate::Options::max_input). A longer message, or more unconsumed input,
    /// closes the connection. A layer that parses a length prefix can reject it immediately.
    pub fn max_input(&self) -> usize {
        self.max_input
    }
}

impl io::Write for Inbound<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        Inbound::write(self, data);
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Inbound<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbound").finish_non_exhaustive()
    }
}
