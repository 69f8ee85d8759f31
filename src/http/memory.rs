//! What hyper holds for one connection, as a charge against the memory budget.
//!
//! 1. The charge is updated after each poll, so what hyper sends or hands over within one costs no shared write.
//! 2. Response chunks are counted exactly. hyper does not show its input buffers, so those are estimated.

use std::any::Any;
use std::ops::Range;

use hyper::Request;
use hyper::body::{Body, Buf, Bytes, Incoming};
use slab::Slab;

use crate::ConnId;
use crate::extension::{Direction, MemoryReservation, SharedReservation};

/// Memory is charged in units of this size. A chunk of at least this size is looked up as a shared one.
const MEMORY_UNIT: usize = 16 * 1024;
/// Roughly what hyper takes to queue one chunk or to keep one header field.
const ENTRY_BYTES: usize = 256;

/// What the transport knows of hyper's input.
#[derive(Clone, Copy, Default)]
pub(super) struct InputCounts {
    /// What hyper has read over HTTP/2 since the last update.
    pub http2_read_len: usize,
    /// The length of the HTTP/1 head that hyper is reading.
    pub head_len: usize,
    /// An estimate of the size to which hyper's HTTP/1 buffer has grown.
    pub buffer_len: usize,
    /// What the last read left in the stream's buffer, which has a charge of its own.
    pub unread_len: usize,
}

/// An HTTP/2 request that the service has not answered.
#[derive(Clone, Copy)]
pub(super) struct PendingRequest {
    head_bytes: usize,
    /// The most of its body that hyper can hold.
    max_body_len: usize,
}

#[derive(Clone, Copy)]
pub(super) enum ChunkKey {
    Owned { bytes: usize },
    Shared { index: usize },
}

#[derive(Default)]
struct DirectionCharge {
    reservation: MemoryReservation,
    reported_bytes: usize,
}

impl DirectionCharge {
    /// Charges `bytes`, and reports those and `other_bytes`, which are charged elsewhere, to the connection.
    /// Returns false if that has been closed for the budget.
    #[inline]
    fn set(&mut self, conn: ConnId, direction: Direction, bytes: usize, other_bytes: usize) -> bool {
        let round = |bytes: usize| bytes / MEMORY_UNIT * MEMORY_UNIT;
        self.reservation.set(round(bytes));
        let current = round(bytes + other_bytes);
        let previous = std::mem::replace(&mut self.reported_bytes, current);
        current == previous
            || conn.with(|conn| conn.update_external_memory(direction, previous, current)) != Some(false)
    }
}

#[derive(Default)]
pub(super) struct HyperMemory {
    input: DirectionCharge,
    output: DirectionCharge,

    // Sums over the pending requests.
    head_bytes: usize,
    max_body_len: usize,
    body_count: usize,
    /// The estimate of what their bodies hold: what was read in polls in which no service made progress.
    body_bytes: usize,
    /// Since the last update, a service has been woken or has answered.
    pub has_service_progress: bool,

    owned_chunk_bytes: usize,
    /// Chunks that have other owners. Each gets its reservation at the next update.
    shared_chunks: Slab<(Range<*const u8>, Option<SharedReservation>)>,
    has_unreserved_chunks: bool,
    /// The length of those that are reserved and not borrowed.
    shared_chunk_bytes: usize,
}

impl HyperMemory {
    pub fn add_request(&mut self, request: &Request<Incoming>, stream_window: usize) -> PendingRequest {
        let fields =
            request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + ENTRY_BYTES);
        let body_len = request.body().size_hint().upper().unwrap_or(u64::MAX);
        let pending = PendingRequest {
            head_bytes: fields.sum::<usize>()
                + request.uri().path_and_query().map_or(0, |path| path.as_str().len()),
            max_body_len: body_len.min(stream_window as u64) as usize,
        };
        self.head_bytes += pending.head_bytes;
        self.max_body_len += pending.max_body_len;
        self.body_count += usize::from(pending.max_body_len > 0);
        pending
    }

    pub fn remove_request(&mut self, pending: PendingRequest) {
        self.head_bytes -= pending.head_bytes;
        self.max_body_len -= pending.max_body_len;
        if pending.max_body_len > 0 {
            self.body_bytes -= pending.max_body_len.min(self.body_bytes / self.body_count);
            self.body_count -= 1;
        }
        self.has_service_progress = true;
    }

    #[inline]
    pub fn add_chunk<D: Buf + 'static>(&mut self, data: &D) -> ChunkKey {
        let any: &dyn Any = data;
        let bytes = match any.downcast_ref::<Bytes>() {
            Some(bytes) if bytes.len() >= MEMORY_UNIT && !bytes.is_unique() => {
                self.has_unreserved_chunks = true;
                return ChunkKey::Shared { index: self.shared_chunks.insert((bytes.as_ptr_range(), None)) };
            }
            _ if any.is::<&'static [u8]>() => ENTRY_BYTES,
            _ => ENTRY_BYTES + data.remaining(),
        };
        self.owned_chunk_bytes += bytes;
        ChunkKey::Owned { bytes }
    }

    #[inline]
    pub fn remove_chunk(&mut self, key: ChunkKey) {
        match key {
            ChunkKey::Owned { bytes } => self.owned_chunk_bytes -= bytes,
            ChunkKey::Shared { index } => {
                let (_, reservation) = self.shared_chunks.remove(index);
                self.shared_chunk_bytes -= reservation.as_ref().map_or(0, get_counted_bytes);
            }
        }
    }

    /// Follows each poll of hyper. Returns false if the connection has been closed for the budget.
    #[inline]
    pub fn update(&mut self, conn: ConnId, counts: &mut InputCounts) -> bool {
        let read_len = std::mem::take(&mut counts.http2_read_len);
        let added_len = if std::mem::take(&mut self.has_service_progress) { 0 } else { read_len };
        self.body_bytes = self.max_body_len.min(self.body_bytes + added_len);
        let input_bytes = counts.buffer_len + self.head_bytes + self.body_bytes;
        self.input.set(conn, Direction::Input, input_bytes, counts.unread_len);

        if std::mem::take(&mut self.has_unreserved_chunks) {
            for (_, (addresses, reservation)) in &mut self.shared_chunks {
                if reservation.is_none() {
                    let reservation = reservation.insert(SharedReservation::new(addresses.clone(), true));
                    self.shared_chunk_bytes += get_counted_bytes(reservation);
                }
            }
        }
        self.output.set(conn, Direction::Output, self.owned_chunk_bytes, self.shared_chunk_bytes)
    }

    /// hyper's connection has been dropped.
    pub fn release(&mut self, conn: ConnId) {
        self.input.set(conn, Direction::Input, 0, 0);
        self.output.set(conn, Direction::Output, 0, 0);
    }
}

fn get_counted_bytes(reservation: &SharedReservation) -> usize {
    if reservation.is_borrowed() { 0 } else { reservation.bytes() }
}
