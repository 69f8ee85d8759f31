//! One simulated TCP connection between the loop's socket and the peer.
//!
//! 1. Bytes that the peer sent before a reset are still read. The reset is reported once, by the first read
//!    or send that reaches it. Later reads return EOF, and later sends `EPIPE`.
//! 2. Closing with unread input resets the peer. Sending to a closed peer causes a reset too.
//! 3. The send buffer keeps delivering after a normal close, and FIN follows its last byte. A reset in either
//!    direction discards it.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use bytes::BytesMut;
use rustix::io::Errno;

use super::fault_rng::FaultRng;
use super::trace::Trace;
use crate::net::ConnId;
use crate::selector::{Buffer, DispatchStage, Event, Interest, READ_SIZE, Token};
use crate::stream::CloseReason;

/// The peer's receive window. It ensures that a handler that writes while it is writable eventually stops.
const MAX_UNREAD_BYTES: usize = 64 * 1024 * 1024;

/// The maximum bytes in flight from one joined handler to the other.
const JOINED_WINDOW: usize = 256 * 1024;

/// The maximum reads of one socket in one turn, or after a stop.
const MAX_BURST_READS: usize = 3;

/// The unacknowledged byte count of a stalled peer. It must exceed 1, which is the count for a FIN.
const STALLED_BYTES: usize = 4096;

pub(super) struct SimConnection {
    /// Counts a test's connections from 1.
    pub number: usize,
    pub id: OnceCell<ConnId>,
    pub reason: OnceCell<CloseReason>,
    /// The connection whose handler acts as this one's peer.
    pub joined: OnceCell<Weak<SimConnection>>,
    pub socket: RefCell<SimSocket>,
    pub trace: Rc<Trace>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ConnectPhase {
    Pending,
    /// Not yet reported to the loop.
    Resolved(Result<(), Errno>),
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PeerState {
    Open,
    HalfClosed,
    Closed,
    Reset,
}

pub(super) struct SimSocket {
    pub token: Token,
    pub stage: DispatchStage,
    pub completions: VecDeque<Event>,
    pub connect_phase: ConnectPhase,
    pub peer: PeerState,
    pub peer_address: SocketAddr,
    pub error: Option<Errno>,
    pub awaits_error: bool,
    has_reported_error: bool,

    pub input: BytesMut,
    pub is_receiving: bool,
    /// Reads that were in flight when receiving was stopped.
    late_reads: usize,
    has_input_ended: bool,

    /// Bytes that the kernel has accepted and the peer has not received.
    send_buffer: BytesMut,
    pub send_buffer_capacity: usize,
    /// A reset has discarded bytes of the send buffer, so no FIN arrives.
    has_lost_output: bool,
    /// Bytes that the peer has received, up to `receive_window`.
    pub output: BytesMut,
    receive_window: usize,
    /// How many more bytes a stalled peer receives. `None` if it is not stalled.
    pub read_credit: Option<usize>,
    pub awaits_writable: bool,
    sent_eof: bool,
    pub sends_reset: bool,
    pub is_closed: bool,
}

impl SimSocket {
    pub fn new(token: Token, connect_phase: ConnectPhase, peer_address: SocketAddr) -> Self {
        Self {
            token,
            stage: DispatchStage::Idle,
            completions: VecDeque::new(),
            connect_phase,
            peer: PeerState::Open,
            peer_address,
            error: None,
            awaits_error: false,
            has_reported_error: false,
            input: BytesMut::new(),
            is_receiving: false,
            late_reads: 0,
            has_input_ended: false,
            send_buffer: BytesMut::new(),
            send_buffer_capacity: 0,
            has_lost_output: false,
            output: BytesMut::new(),
            receive_window: MAX_UNREAD_BYTES,
            read_credit: None,
            awaits_writable: false,
            sent_eof: false,
            sends_reset: false,
            is_closed: false,
        }
    }

    /// The peer's reset arrives.
    pub fn reset(&mut self) {
        self.discard_send_buffer();
        match mem::replace(&mut self.peer, PeerState::Reset) {
            PeerState::Open => self.error = Some(Errno::CONNRESET),
            PeerState::HalfClosed | PeerState::Closed => self.error = Some(Errno::PIPE),
            PeerState::Reset => {}
        }
    }

    /// Input from the peer arrives. A closed socket answers it with a reset, which matters only while
    /// its send buffer is not empty.
    pub fn receive(&mut self, data: &[u8]) {
        self.input.extend_from_slice(data);
        if self.is_closed && !data.is_empty() && !self.send_buffer.is_empty() {
            self.sends_reset = true;
            self.discard_send_buffer();
        }
    }

    fn discard_send_buffer(&mut self) {
        self.has_lost_output |= !self.send_buffer.is_empty();
        self.send_buffer.clear();
    }

    /// Moves bytes from the send buffer to the peer, limited by `receive_window` and `read_credit`.
    pub fn deliver_output(&mut self) {
        if self.peer == PeerState::Closed && !self.send_buffer.is_empty() {
            self.reset();
        }
        let length = self.send_buffer.len().min(self.peer_capacity());
        self.output.unsplit(self.send_buffer.split_to(length));
        self.read_credit = self.read_credit.map(|read_credit| read_credit - length);
    }

    pub fn has_delivered_eof(&self) -> bool {
        self.sent_eof && self.send_buffer.is_empty() && !self.has_lost_output
    }

    /// Forwards this socket's output, EOF and reset to the joined socket `other`.
    pub fn relay_to(&mut self, other: &mut Self) {
        self.receive_window = JOINED_WINDOW.saturating_sub(other.input.len());
        self.deliver_output();
        let output = self.output.split();
        // No input follows an EOF or a reset that the test has injected.
        if other.peer == PeerState::Open {
            other.receive(&output);
        }
        self.receive_window = JOINED_WINDOW.saturating_sub(other.input.len());
        if self.is_closed && self.sends_reset {
            other.reset();
        } else if self.has_delivered_eof() {
            other.peer =
                other.peer.max(if self.is_closed { PeerState::Closed } else { PeerState::HalfClosed });
        }
    }

    pub fn stop(&mut self, rng: &mut FaultRng) {
        if mem::take(&mut self.is_receiving) {
            self.late_reads = rng.pick_up_to(MAX_BURST_READS);
        }
    }

    fn peer_capacity(&self) -> usize {
        self.receive_window.saturating_sub(self.output.len()).min(self.read_credit.unwrap_or(usize::MAX))
    }

    /// The maximum bytes that one send accepts now.
    fn send_capacity(&self) -> usize {
        self.peer_capacity().saturating_add(self.send_buffer_capacity).saturating_sub(self.send_buffer.len())
    }

    fn can_read(&self) -> bool {
        let is_read_enabled = (self.is_receiving || self.late_reads > 0) && !self.has_input_ended;
        is_read_enabled && (!self.input.is_empty() || self.peer > PeerState::Open)
    }

    fn can_report_writable(&self) -> bool {
        // As on Linux, a socket becomes writable only when a third of its send buffer is free.
        let is_writable = self.send_capacity() > self.send_buffer_capacity / 3;
        self.awaits_writable && (is_writable || self.peer >= PeerState::Closed)
    }

    fn can_report_error(&self) -> bool {
        self.awaits_error && !self.has_reported_error && self.error.is_some()
    }

    pub fn unacknowledged(&self) -> usize {
        if !self.send_buffer.is_empty() {
            return self.send_buffer.len() + usize::from(self.sent_eof);
        }
        if self.awaits_writable && !self.can_report_writable() { STALLED_BYTES } else { 0 }
    }

    pub fn has_events(&self) -> bool {
        matches!(self.connect_phase, ConnectPhase::Resolved(_))
            || self.can_read()
            || self.can_report_writable()
            || self.can_report_error()
    }

    /// Whether the socket is idle and has events to report.
    pub fn needs_dispatch(&self) -> bool {
        self.stage == DispatchStage::Idle && (!self.completions.is_empty() || self.has_events())
    }

    /// Generates the completions of the next dispatch. Returns whether there are any.
    pub fn prepare_completions(&mut self, rng: &mut FaultRng) -> bool {
        let mut completions = std::mem::take(&mut self.completions);
        if completions.is_empty() {
            self.generate_completions(rng, |event| completions.push_back(event));
        }
        self.completions = completions;
        self.stage = if self.completions.is_empty() { DispatchStage::Idle } else { DispatchStage::Ready };
        self.stage == DispatchStage::Ready
    }

    pub fn next_completion(&mut self, limit: usize) -> Option<Event> {
        if self.stage != DispatchStage::Scheduled {
            return None;
        }
        let event = if limit > 0 { self.completions.pop_front() } else { None };
        if event.is_none() {
            self.stage = DispatchStage::Idle;
        }
        event
    }

    fn generate_completions(&mut self, rng: &mut FaultRng, mut report: impl FnMut(Event)) {
        if let ConnectPhase::Resolved(result) = self.connect_phase {
            self.connect_phase = ConnectPhase::Done;
            report(Event::Connected(result.map_err(Into::into)));
        }
        if self.can_report_writable() && !rng.one_in(3) {
            self.awaits_writable = false;
            report(Event::Ready(Interest::WRITABLE));
        }
        if self.can_report_error() && !rng.one_in(3) {
            self.has_reported_error = true;
            report(Event::Error);
        }
        for _ in 0..=rng.pick_up_to(MAX_BURST_READS - 1) {
            if self.can_read() {
                report(self.read(rng));
            }
        }
    }

    fn read(&mut self, rng: &mut FaultRng) -> Event {
        self.late_reads = self.late_reads.saturating_sub(1);
        if self.input.is_empty() {
            self.has_input_ended = true;
            // A reset that follows the peer's FIN does not hide the FIN.
            let error = self.error.take_if(|errno| *errno == Errno::CONNRESET);
            return error.map_or(Event::Eof, |errno| Event::ReceiveFailed(errno.into()));
        }
        let bytes = self.input.split_to(rng.pick_chunk_len(self.input.len().min(READ_SIZE))).to_vec();
        Event::Received(Buffer { bytes: bytes[..].into(), ..Buffer::default() })
    }
}

impl SimConnection {
    pub fn joined(&self) -> Option<Rc<Self>> {
        self.joined.get()?.upgrade()
    }

    pub fn record(&self, what: &'static str) {
        self.trace.record(self.number, what, &[]);
    }

    pub fn record_event(&self, event: &Event) {
        match event {
            Event::Received(bytes) => self.trace.record(self.number, "read", bytes),
            Event::Eof => self.record("read EOF"),
            Event::ReceiveFailed(_) => self.record("read a reset"),
            Event::Error => self.record("noticed a reset"),
            Event::Connected(Ok(())) => self.record("connected"),
            Event::Connected(Err(_)) => self.record("was refused"),
            Event::Ready(_) | Event::Accepted(_) | Event::Spliced(_) => {}
        }
    }

    pub fn send(&self, slices: &[IoSlice<'_>], rng: &mut FaultRng) -> rustix::io::Result<usize> {
        let mut socket = self.socket.borrow_mut();
        assert!(
            socket.connect_phase == ConnectPhase::Done && !socket.sent_eof,
            "the loop sent before the connect completed, or after EOF"
        );
        let requested_len = slices.iter().map(|slice| slice.len()).sum();
        match socket.peer {
            PeerState::Reset => return Err(socket.error.take().unwrap_or(Errno::PIPE)),
            PeerState::Closed => {
                socket.reset();
                return Ok(requested_len);
            }
            PeerState::Open | PeerState::HalfClosed => {}
        }
        let sent_len =
            if rng.one_in(8) { 0 } else { rng.pick_chunk_len(socket.send_capacity().min(requested_len)) };
        let start = socket.send_buffer.len();
        for slice in slices {
            let remaining = start + sent_len - socket.send_buffer.len();
            socket.send_buffer.extend_from_slice(&slice[..slice.len().min(remaining)]);
        }
        self.trace.record(
            self.number,
            if sent_len == 0 { "found no room" } else { "sent" },
            &socket.send_buffer[start..],
        );
        socket.deliver_output();
        Ok(sent_len)
    }

    pub fn send_eof(&self) {
        if !mem::replace(&mut self.socket.borrow_mut().sent_eof, true) {
            self.record("sent EOF");
        }
    }

    pub fn close(&self) {
        let mut socket = self.socket.borrow_mut();
        socket.is_closed = true;
        socket.sends_reset |= !socket.input.is_empty();
        let sends_reset = socket.sends_reset;
        if sends_reset {
            socket.discard_send_buffer();
        }
        drop(socket);
        if sends_reset { self.record("sent a reset") } else { self.send_eof() }
    }
}
