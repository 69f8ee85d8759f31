//! The encoding of a request's `user_data`, and decoded completions.

use std::os::fd::OwnedFd;

use crate::selector::Buffer;

bitflags::bitflags! {
    /// A kind of request, or a set of them. A socket has at most one of each kind in flight.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Op: u16 {
        const EVENTFD = 1;
        const ACCEPT = 1 << 1;
        const RECV_MULTI = 1 << 2;
        const RECV = 1 << 3;
        /// Polls for readability before a direct read or an accept.
        const POLL_INPUT = 1 << 4;
        const POLL_READABLE = 1 << 5;
        const POLL_WRITABLE = 1 << 6;
        /// The kernel completes every poll immediately if the peer has half-closed. A multishot poll reports
        /// that once and stays armed, so it can still wait for writability.
        const POLL_WRITABLE_MULTI = 1 << 7;
        /// Multishot, for the same reason.
        const POLL_ERROR = 1 << 8;
        const CONNECT = 1 << 9;
        /// A send or a read that completes within the enter that submits it.
        const IMMEDIATE = 1 << 10;
        /// Edge-triggered: it reports each arrival once, so the socket must be read until it is empty.
        const POLL_INPUT_MULTI = 1 << 12;
        /// In a tag, it is combined with the kind that it cancels.
        const CANCEL = 1 << 13;
        const TIMERFD = 1 << 14;
    }
}

/// A request's `user_data`. A slot is not reused while it has a request in flight, so no
/// generation is needed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tag {
    pub op: Op,
    pub index: u32,
}

impl From<Tag> for u64 {
    fn from(tag: Tag) -> Self {
        Self::from(tag.op.bits()) << 32 | Self::from(tag.index)
    }
}

impl From<u64> for Tag {
    fn from(data: u64) -> Self {
        Self { op: Op::from_bits_retain((data >> 32) as u16), index: data as u32 }
    }
}

/// The resource that a completion owns. It must be released even if its socket has been closed.
pub(super) enum Payload {
    None,
    Bytes(Buffer),
    Socket(OwnedFd),
}

pub(super) struct Completion {
    pub tag: Tag,
    pub result: rustix::io::Result<usize>,
    pub payload: Payload,
    /// The request has ended: `IORING_CQE_F_MORE` is clear. A final completion may carry a payload too.
    pub is_final: bool,
    /// `IORING_CQE_F_SOCK_NONEMPTY`: the socket has more bytes, or the listener more clients.
    pub is_nonempty: bool,
}
