//! A queue of unsent bytes, which holds a pooled buffer only while it is not empty.
//!
//! `Counters::queued_output` is the sum of the lengths of all send queues.

use bytes::Bytes;

use super::buffers::Buffers;
use super::file::FilePart;
use super::output::{AdvanceResult, OutputBuffer};
use crate::buffer::Reusable;

#[derive(Default)]
pub(super) struct SendQueue(Option<Box<OutputBuffer>>);

impl SendQueue {
    #[inline]
    pub fn output(&self) -> Option<&OutputBuffer> {
        self.0.as_deref()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.output().map_or(0, OutputBuffer::len)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub fn limited_len(&self, additional: usize) -> usize {
        self.output().map_or(0, |output| output.limited_len(additional))
    }

    pub fn owned_len(&self) -> usize {
        self.output().map_or(0, OutputBuffer::owned_len)
    }

    #[inline]
    pub fn has_files(&self) -> bool {
        self.output().is_some_and(OutputBuffer::has_files)
    }

    #[inline]
    pub fn front_file(&self) -> Option<&FilePart> {
        self.output()?.front_file()
    }

    pub fn first_file(&mut self) -> Option<&mut FilePart> {
        self.0.as_mut()?.first_file()
    }

    pub fn on_file_read(&mut self, bytes: Bytes) {
        if let Some(output) = &mut self.0 {
            output.on_file_read(bytes);
        }
    }

    /// Appends `data` if the queue is not empty and its length stays within `limit`.
    #[inline]
    pub fn try_merge(&mut self, data: &[u8], limit: usize, buffers: &Buffers) -> bool {
        match &mut self.0 {
            Some(output) if output.len() + data.len() <= limit => output.push_copy(data),
            _ => return false,
        }
        buffers.counters.queued_output.add(data.len());
        true
    }

    /// Runs `push`, which must only append. Its second argument collects shared payloads that it does not retain.
    #[inline]
    pub fn push<T>(
        &mut self,
        buffers: &mut Buffers,
        push: impl FnOnce(&mut OutputBuffer, &mut Vec<Bytes>) -> T,
    ) -> T {
        let output = self.0.get_or_insert_with(|| buffers.outputs.take());
        let previous_len = output.len();
        let outcome = push(output, &mut buffers.released);
        buffers.counters.queued_output.add(output.len() - previous_len);
        self.recycle_if_empty(buffers);
        outcome
    }

    /// Moves all of `other` to the back of this queue.
    pub fn append(&mut self, other: &mut Self, buffers: &mut Buffers) {
        if let Some(mut moved) = other.0.take() {
            self.0.get_or_insert_with(|| buffers.outputs.take()).append(&mut moved);
            buffers.outputs.release(moved);
        }
    }

    /// Removes up to `count` bytes from the front, and their message marker if `is_message`.
    #[inline]
    pub fn advance(&mut self, count: usize, is_message: bool, buffers: &mut Buffers) -> AdvanceResult {
        let Some(output) = &mut self.0 else { return AdvanceResult::default() };
        let previous_len = output.len();
        let advanced = output.advance(count, is_message, &mut buffers.released);
        buffers.counters.queued_output.subtract(previous_len - output.len());
        self.recycle_if_empty(buffers);
        advanced
    }

    /// Returns the number of bytes dropped.
    pub fn clear(&mut self, buffers: &mut Buffers) -> usize {
        self.remove_message_markers(buffers);
        self.advance(usize::MAX, false, buffers).bytes
    }

    /// Removes the message boundaries and keeps the bytes.
    pub fn remove_message_markers(&mut self, buffers: &mut Buffers) {
        if let Some(output) = &mut self.0 {
            buffers.counters.queued_output.subtract(output.remove_message_markers());
            self.recycle_if_empty(buffers);
        }
    }

    /// Adds a flush marker at the end, which `advance` counts when it passes it. Returns false if the queue is
    /// empty.
    pub fn mark_flush(&mut self) -> bool {
        self.0.as_mut().map(|output| output.mark_flush()).is_some()
    }

    #[inline]
    pub fn charge_shared(&mut self) {
        if let Some(output) = &mut self.0 {
            output.charge_shared();
        }
    }

    pub fn trim(&mut self) {
        if let Some(output) = &mut self.0 {
            output.trim();
        }
    }

    #[inline]
    fn recycle_if_empty(&mut self, buffers: &mut Buffers) {
        if let Some(mut output) = self.0.take_if(|output| output.len() == 0) {
            output.clear_markers();
            buffers.outputs.release(output);
        }
    }
}
