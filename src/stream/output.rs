//! The buffer of a connection's unsent bytes.
//!
//! 1. The stream is `chunks`, in order, and then `tail`.
//! 2. Copied writes are merged in `tail`, which becomes a chunk when it is full or a shared payload is appended.
//! 3. One write is never split between chunks.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem;
use std::ops::Range;

use arrayvec::ArrayVec;
use bytes::{Buf, Bytes, BytesMut};

use super::file::FilePart;
use super::message::WriteUnit;
use crate::buffer::{ByteQueue, Reusable};
use crate::memory::{self, MemoryReservation, SharedReservation};

/// Shorter shared payloads are copied, which costs less than a separate `IoSlice`.
pub(crate) const MIN_SHARED_LEN: usize = 1024;
/// From this length, a copy costs more than a separate system call outside the flush's batch.
pub(crate) const MIN_DIRECT_SEND_LEN: usize = 32 * 1024;
pub(crate) const SLICES_PER_SEND: usize = 64;
/// A write of at least this length can take several sends, so its range is tracked to detect its completion.
const LARGE_WRITE: usize = 8 * 1024;
/// The maximum length of `tail`. A long send queue is split into chunks, which are freed as they are sent and never
/// reallocated.
const TAIL_LIMIT: usize = 256 * 1024;
/// A short chunk is coalesced with the following ones for a layer, up to this length.
const COALESCE_LIMIT: usize = 16 * 1024;

/// The length that a queued file counts as against `max_output`, since it holds a descriptor and no memory.
const FILE_COST: usize = 64 * 1024;

/// A marker at a stream offset.
enum StreamMarker {
    Message(Range<u64>, WriteUnit),
    /// The end of a message formed by byte writes.
    Boundary(u64),
    Flush(u64),
}

impl StreamMarker {
    fn start(&self) -> u64 {
        match self {
            Self::Message(range, _) => range.start,
            Self::Boundary(offset) | Self::Flush(offset) => *offset,
        }
    }

    fn end(&self) -> u64 {
        if let Self::Message(range, _) = self { range.end } else { self.start() }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct AdvanceResult {
    pub bytes: usize,
    pub has_completed_write: bool,
    /// The number of flush markers passed.
    pub flushes: usize,
}

/// The next bytes for a layer to encode.
pub(super) struct EncodeInput<'a> {
    pub bytes: &'a [u8],
    /// The shared payload that contains `bytes`.
    pub shared: Option<&'a Bytes>,
    pub unit: WriteUnit,
}

enum OutputChunk {
    Owned(Box<ByteQueue>),
    Shared(Bytes, Option<SharedReservation>),
    File(Box<FilePart>),
}

impl OutputChunk {
    /// Its bytes, unless they are in a file.
    #[inline]
    fn as_slice(&self) -> Option<&[u8]> {
        match self {
            Self::Owned(bytes) => Some(bytes.as_slice()),
            Self::Shared(bytes, _) => Some(bytes),
            Self::File(_) => None,
        }
    }

    fn is_borrowed(&self) -> bool {
        matches!(self, Self::Shared(_, Some(charge)) if charge.is_borrowed())
    }

    #[inline]
    fn len(&self) -> usize {
        match self {
            Self::File(part) => part.len(),
            _ => self.as_slice().map_or(0, <[u8]>::len),
        }
    }
}

#[derive(Default)]
pub(crate) struct OutputBuffer {
    chunks: VecDeque<OutputChunk>,
    /// How many chunks at the front count against the memory budget.
    charged_chunks: usize,
    /// How much of the first chunk has been sent. That part is freed only with the rest.
    front_sent_len: usize,
    /// A chunk's reservation may be [borrowed](SharedReservation::is_borrowed). No second one is added then.
    has_borrowed: bool,
    /// The charge for the capacity of `chunks`, which is most of the memory of a subscriber to shared messages.
    charge: MemoryReservation,
    tail: ByteQueue,
    /// Short chunks are split off this buffer, which is reused once they have been dropped.
    headers: BytesMut,
    /// The stream offsets of the first unsent byte and of the end.
    unsent: Range<u64>,
    large_writes: VecDeque<Range<u64>>,
    /// No queued write is longer than this.
    largest_write: usize,
    markers: VecDeque<StreamMarker>,
    /// The memory of the message markers. It counts towards `len`, so the number of empty messages is bounded too.
    overhead: usize,
    file_count: usize,
    file_bytes: usize,
}

impl OutputBuffer {
    #[inline]
    pub fn len(&self) -> usize {
        self.byte_len() + self.overhead
    }

    #[inline]
    fn byte_len(&self) -> usize {
        (self.unsent.end - self.unsent.start) as usize
    }

    /// The length to compare with a limit after a write of `additional` bytes. It excludes the largest write.
    #[inline]
    pub fn limited_len(&self, additional: usize) -> usize {
        self.memory_len() + self.file_count * FILE_COST + additional - self.largest_write.max(additional)
    }

    /// Its length without its files.
    #[inline]
    fn memory_len(&self) -> usize {
        self.len() - self.file_bytes
    }

    /// The approximate number of bytes that dropping it would free.
    pub fn owned_len(&self) -> usize {
        let length = self.memory_len() + self.front_sent_len + self.tail.consumed_len();
        if !self.has_borrowed || memory::is_borrowed_counted() {
            return length;
        }
        let borrowed = self.chunks.iter().enumerate().filter(|(_, chunk)| chunk.is_borrowed());
        length - borrowed.map(|(index, chunk)| chunk.len() + self.sent_len_of(index)).sum::<usize>()
    }

    fn sent_len_of(&self, chunk_index: usize) -> usize {
        if chunk_index == 0 { self.front_sent_len } else { 0 }
    }

    pub fn push_file(&mut self, part: FilePart) {
        let largest_write = self.largest_write;
        self.record_write(part.len());
        self.largest_write = largest_write;
        self.file_count += 1;
        self.file_bytes += part.len();
        self.seal_tail();
        self.chunks.push_back(OutputChunk::File(Box::new(part)));
    }

    #[inline]
    pub(super) fn has_files(&self) -> bool {
        self.file_count > 0
    }

    /// The file at the front of the queue, unless a marker precedes it.
    #[inline]
    pub(super) fn front_file(&self) -> Option<&FilePart> {
        let is_behind_message =
            || self.markers.front().is_some_and(|marker| marker.start() == self.unsent.start);
        match self.chunks.front()? {
            OutputChunk::File(part) if !is_behind_message() => Some(part),
            _ => None,
        }
    }

    pub(super) fn first_file(&mut self) -> Option<&mut FilePart> {
        self.chunks
            .iter_mut()
            .find_map(|chunk| if let OutputChunk::File(part) = chunk { Some(&mut **part) } else { None })
    }

    /// Replaces the first `bytes.len()` bytes of the first file with `bytes`.
    pub(super) fn on_file_read(&mut self, bytes: Bytes) {
        let Some(index) = self.chunks.iter().position(|chunk| chunk.as_slice().is_none()) else { return };
        if let OutputChunk::File(part) = &mut self.chunks[index] {
            part.range.start += bytes.len() as u64;
        }
        if self.chunks[index].len() == 0 {
            self.chunks.remove(index);
            self.file_count -= 1;
        }
        self.file_bytes -= bytes.len();
        self.largest_write = self.largest_write.max(bytes.len());
        self.chunks.insert(index, OutputChunk::Shared(bytes, None));
        self.charged_chunks = self.charged_chunks.min(index);
    }

    #[inline]
    pub fn push_copy(&mut self, data: &[u8]) {
        self.record_write(data.len());
        if self.tail.len() + data.len() > TAIL_LIMIT {
            self.seal_tail();
        }
        self.tail.append(data);
    }

    #[inline]
    pub fn push_copy_mut(&mut self, data: &[u8]) -> &mut [u8] {
        self.push_copy(data);
        self.tail.last_mut(data.len())
    }

    #[inline]
    pub fn push_zeroes(&mut self, length: usize) -> &mut [u8] {
        if self.tail.len() + length > TAIL_LIMIT {
            self.seal_tail();
        }
        self.tail.append_zeroes(length);
        self.record_write(length);
        self.tail.last_mut(length)
    }

    #[inline]
    pub fn push_clone(&mut self, data: &Bytes) {
        if data.len() < MIN_SHARED_LEN { self.push_copy(data) } else { _ = self.push_shared(data.clone()) }
    }

    /// Runs `push`, which makes one write, and marks that write as a `unit`.
    #[inline]
    pub fn push_unit(&mut self, unit: WriteUnit, push: impl FnOnce(&mut Self)) {
        let start = self.unsent.end;
        push(self);
        if unit != WriteUnit::Stream {
            self.markers.push_back(StreamMarker::Message(start..self.unsent.end, unit));
            self.overhead += size_of::<StreamMarker>();
        }
    }

    pub(super) fn has_markers(&self) -> bool {
        !self.markers.is_empty()
    }

    /// Whether bytes follow the last mark.
    #[inline]
    pub(super) fn has_unmarked_end(&self) -> bool {
        self.markers.back().map_or(self.unsent.start, StreamMarker::end) < self.unsent.end
    }

    pub(super) fn mark_boundary(&mut self) {
        self.markers.push_back(StreamMarker::Boundary(self.unsent.end));
        self.overhead += size_of::<StreamMarker>();
    }

    pub(super) fn mark_flush(&mut self) {
        self.markers.push_back(StreamMarker::Flush(self.unsent.end));
    }

    /// Removes the message markers, and returns the resulting decrease in `len`.
    pub fn remove_message_markers(&mut self) -> usize {
        self.markers.retain(|marker| matches!(marker, StreamMarker::Flush(_)));
        mem::take(&mut self.overhead)
    }

    #[inline]
    pub(super) fn clear_markers(&mut self) {
        self.markers.clear();
    }

    /// Returns `data` if it was copied instead of retained.
    pub fn push_shared(&mut self, data: Bytes) -> Option<Bytes> {
        if data.len() < MIN_SHARED_LEN {
            self.push_copy(&data);
            return Some(data);
        }
        self.record_write(data.len());
        self.seal_tail();
        self.chunks.push_back(OutputChunk::Shared(data, None));
        None
    }

    /// Moves everything in `other` to the back.
    pub fn append(&mut self, other: &mut Self) {
        if self.len() == 0 {
            return mem::swap(self, other);
        }
        let largest_write = self.largest_write.max(mem::take(&mut other.largest_write));
        let rebase_offset = |offset| offset - other.unsent.start + self.unsent.end;
        self.markers.extend(other.markers.drain(..).map(|marker| match marker {
            StreamMarker::Message(range, unit) => {
                StreamMarker::Message(rebase_offset(range.start)..rebase_offset(range.end), unit)
            }
            StreamMarker::Boundary(offset) => StreamMarker::Boundary(rebase_offset(offset)),
            StreamMarker::Flush(offset) => StreamMarker::Flush(rebase_offset(offset)),
        }));
        self.overhead += mem::take(&mut other.overhead);
        self.has_borrowed |= mem::take(&mut other.has_borrowed);
        self.file_count += mem::take(&mut other.file_count);
        self.file_bytes += mem::take(&mut other.file_bytes);
        if !other.chunks.is_empty() {
            self.record_write(other.byte_len() - other.tail.len());
            self.seal_tail();
            self.chunks.append(&mut other.chunks);
        }
        self.push_copy(other.tail.as_slice());
        self.largest_write = largest_write;
        other.tail.consume(usize::MAX);
        other.large_writes.clear();
        other.unsent = 0..0;
        other.charged_chunks = 0;
        other.front_sent_len = 0;
    }

    #[inline]
    fn record_write(&mut self, length: usize) {
        let write = self.unsent.end..self.unsent.end + length as u64;
        self.unsent.end = write.end;
        self.largest_write = self.largest_write.max(length);
        if length >= LARGE_WRITE {
            self.large_writes.push_back(write);
        }
    }

    fn seal_tail(&mut self) {
        let unsent = self.tail.as_slice();
        if unsent.len() >= MIN_SHARED_LEN {
            self.tail.shrink();
            self.chunks.push_back(OutputChunk::Owned(Box::new(mem::take(&mut self.tail))));
        } else if !unsent.is_empty() {
            // A short header before shared bytes must not pin a large buffer, nor cost an allocation.
            if !self.headers.try_reclaim(unsent.len()) {
                self.headers = BytesMut::with_capacity(MIN_SHARED_LEN);
            }
            self.headers.extend_from_slice(unsent);
            self.chunks.push_back(OutputChunk::Shared(self.headers.split().freeze(), None));
            self.tail.consume(usize::MAX);
        }
    }

    /// Charges the shared payloads to the memory budget. That writes to counters which all loops share, so it is
    /// deferred until the queue cannot be sent promptly.
    pub fn charge_shared(&mut self) {
        for index in self.charged_chunks..self.chunks.len() {
            let sent_len = self.sent_len_of(index);
            if let OutputChunk::Shared(bytes, charge @ None) = &mut self.chunks[index] {
                let reservation = if sent_len + bytes.len() < MIN_SHARED_LEN || bytes.is_unique() {
                    SharedReservation::unique(sent_len + bytes.len())
                } else {
                    let Range { start, end } = bytes.as_ptr_range();
                    SharedReservation::new(start.wrapping_sub(sent_len)..end, !self.has_borrowed)
                };
                self.has_borrowed |= charge.insert(reservation).is_borrowed();
            }
        }
        self.charged_chunks = self.chunks.len();
        self.charge.set(self.footprint() - self.tail.footprint());
    }

    /// The bytes up to the first file.
    fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.chunks
            .iter()
            .map(OutputChunk::as_slice)
            .chain([Some(self.tail.as_slice())])
            .map_while(|slice| slice)
    }

    /// Returns the contents as `Bytes` that other send queues can share.
    pub(super) fn to_shared(&self) -> Vec<Bytes> {
        let chunks = self.chunks.iter().map(|chunk| match chunk {
            OutputChunk::Shared(bytes, _) if bytes.len() >= MIN_SHARED_LEN => bytes.clone(),
            chunk => Bytes::copy_from_slice(chunk.as_slice().unwrap_or_default()),
        });
        chunks
            .chain([Bytes::copy_from_slice(self.tail.as_slice())])
            .filter(|slice| !slice.is_empty())
            .collect()
    }

    /// Returns the first message, or up to `limit` bytes before the next marker. A short chunk is coalesced with
    /// the following ones in `scratch`. With `keeps_messages`, so is any message that spans chunks.
    pub(super) fn front<'a>(
        &'a self,
        limit: usize,
        keeps_messages: bool,
        scratch: impl FnOnce() -> &'a mut ByteQueue,
    ) -> EncodeInput<'a> {
        let (length, unit) = match self.markers.front() {
            Some(StreamMarker::Message(range, unit)) if range.start == self.unsent.start => {
                ((range.end - range.start) as usize, *unit)
            }
            marker => (
                limit.min((marker.map_or(self.unsent.end, StreamMarker::start) - self.unsent.start) as usize),
                WriteUnit::Stream,
            ),
        };
        let (first, shared) = match self.chunks.front() {
            Some(OutputChunk::Shared(bytes, _)) => (&bytes[..], Some(bytes)),
            chunk => {
                (chunk.map_or(Some(self.tail.as_slice()), OutputChunk::as_slice).unwrap_or_default(), None)
            }
        };
        let (short_len, join_limit) =
            if keeps_messages { (length, length) } else { (MIN_SHARED_LEN, COALESCE_LIMIT) };
        if first.len() >= length.min(short_len) {
            return EncodeInput { bytes: &first[..length.min(first.len())], shared, unit };
        }
        let coalesced = scratch();
        let length = length.min(join_limit);
        for slice in self.slices() {
            coalesced.append(&slice[..slice.len().min(length - coalesced.len())]);
            if coalesced.len() == length {
                break;
            }
        }
        EncodeInput { bytes: coalesced.as_slice(), shared: None, unit }
    }

    /// Removes up to `count` bytes from the front, and their message marker if `is_message`. Fully sent shared
    /// payloads are moved to `released`.
    #[inline]
    pub fn advance(&mut self, count: usize, is_message: bool, released: &mut Vec<Bytes>) -> AdvanceResult {
        let bytes = count.min(self.byte_len());
        let mut count = bytes;
        if is_message {
            self.markers.pop_front();
            self.overhead -= size_of::<StreamMarker>();
        }
        let sent = self.unsent.start..self.unsent.start + count as u64;
        self.unsent.start = sent.end;
        while let Some(chunk) = self.chunks.front_mut() {
            if let OutputChunk::File(part) = chunk {
                self.file_bytes -= count.min(part.len());
                self.file_count -= usize::from(count >= part.len());
            }
            if count < chunk.len() {
                self.front_sent_len += if chunk.as_slice().is_some() { count } else { 0 };
                match chunk {
                    OutputChunk::Owned(bytes) => bytes.consume(mem::take(&mut count)),
                    OutputChunk::Shared(bytes, _) => bytes.advance(mem::take(&mut count)),
                    OutputChunk::File(part) => part.range.start += mem::take(&mut count) as u64,
                }
                break;
            }
            count -= chunk.len();
            self.front_sent_len = 0;
            self.charged_chunks = self.charged_chunks.saturating_sub(1);
            self.has_borrowed &= !chunk.is_borrowed();
            if let Some(OutputChunk::Shared(bytes, _)) = self.chunks.pop_front() {
                released.push(bytes);
            }
        }
        self.tail.consume(count);
        self.largest_write = self.largest_write.min(self.byte_len() - self.file_bytes);
        while self.large_writes.pop_front_if(|write| write.end <= sent.end).is_some() {}
        let mut flushes = 0;
        let is_passed = |marker: &mut StreamMarker| {
            !matches!(marker, StreamMarker::Message(..)) && marker.start() <= sent.end
        };
        while let Some(marker) = self.markers.pop_front_if(is_passed) {
            match marker {
                StreamMarker::Flush(_) => flushes += 1,
                _ => self.overhead -= size_of::<StreamMarker>(),
            }
        }
        let has_completed_write =
            !sent.is_empty() && self.large_writes.front().is_none_or(|write| write.start > sent.start);
        AdvanceResult { bytes, has_completed_write, flushes }
    }
}

/// Adds the front of `output` and then of `extra` to `slices`, up to `limit` bytes or the first
/// file. Returns how many bytes that is.
#[inline]
pub(super) fn gather_slices<'a, const N: usize>(
    output: Option<&'a OutputBuffer>,
    extra: &'a [u8],
    limit: usize,
    slices: &mut ArrayVec<IoSlice<'a>, N>,
) -> usize {
    let mut total = 0;
    let end = slices.len() + SLICES_PER_SEND;
    // Returns whether more can be added. An iterator chain costs 150 more instructions per send.
    let mut add = |slice: &'a [u8]| {
        let slice = &slice[..slice.len().min(limit - total)];
        if !slice.is_empty() {
            slices.push(IoSlice::new(slice));
            total += slice.len();
        }
        total < limit && slices.len() < end
    };
    let can_add_more = output.is_none_or(|output| {
        output.chunks.iter().all(|chunk| chunk.as_slice().is_some_and(&mut add))
            && add(output.tail.as_slice())
    });
    if can_add_more {
        add(extra);
    }
    total
}

impl Reusable for OutputBuffer {
    fn footprint(&self) -> usize {
        self.tail.footprint()
            + self.chunks.capacity() * size_of::<OutputChunk>()
            + self.large_writes.capacity() * size_of::<Range<u64>>()
            + self.markers.capacity() * size_of::<StreamMarker>()
    }

    fn trim(&mut self) {
        self.tail.trim();
        // The other owners of a borrowed payload may have dropped it.
        if self.has_borrowed
            && let Some(OutputChunk::Shared(bytes, Some(charge))) =
                self.chunks.iter_mut().find(|chunk| chunk.is_borrowed())
            && bytes.is_unique()
        {
            *charge = SharedReservation::unique(charge.bytes());
            self.has_borrowed = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_writes_and_partial_sends_preserve_the_byte_stream() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut output = OutputBuffer::default();
        let mut staged = OutputBuffer::default();
        let mut expected = VecDeque::<u8>::new();
        let mut released = Vec::new();
        for round in 0..400 {
            for _ in 0..random.usize(..4) {
                let data = vec![round as u8; random.usize(..1 << random.clone().u32(..19))];
                expected.extend(&data);
                if random.bool() { staged.push_copy(&data) } else { drop(staged.push_shared(data.into())) }
            }
            output.append(&mut staged);
            assert_eq!((staged.len(), output.len()), (0, expected.len()));
            assert_eq!(output.slices().collect::<Vec<_>>().concat(), *expected.make_contiguous());
            let sent = random.usize(..=output.len());
            output.advance(sent, false, &mut released);
            expected.drain(..sent);
        }
    }

    #[test]
    fn partial_send_of_a_large_write_does_not_complete_it() {
        let mut output = OutputBuffer::default();
        let mut released = Vec::new();
        output.push_copy(b"head");
        output.push_copy(&[0; 3 * LARGE_WRITE]);
        let completed = [10, LARGE_WRITE, 2 * LARGE_WRITE - 6]
            .map(|sent| output.advance(sent, false, &mut released).has_completed_write);
        assert_eq!(completed, [true, false, true]);
    }

    #[test]
    fn limited_len_excludes_the_largest_write() {
        let mut output = OutputBuffer::default();
        assert_eq!(output.limited_len(5000), 0);
        output.push_copy(&[0; 5000]);
        assert_eq!([100, 6000].map(|additional| output.limited_len(additional)), [100, 5000]);
    }
}
