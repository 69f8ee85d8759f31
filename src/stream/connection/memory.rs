//! A connection's share of the memory budget.

use super::Connection;
use crate::memory::{self, PressureLevel};
use crate::stream::buffers::Buffers;
use crate::stream::lifecycle::ConnRole;
use crate::stream::memory_usage::{Direction, MemoryUsage};
use crate::stream::reason::CloseReason;
use crate::stream::recv::{ExchangeState, PauseReasons};
use crate::stream::send_queue::SendQueue;

impl Connection {
    /// Whether it holds memory that the next flush will not free, or is paused by memory pressure.
    #[inline]
    pub fn holds_memory(&self) -> bool {
        self.recv.has_buffer()
            || self.send.is_stalled()
            || self.recv.pauses().intersects(PauseReasons::MEMORY | PauseReasons::ADMISSION)
            || self.cold_state.as_ref().is_some_and(|cold_state| cold_state.external_memory.total() > 0)
            || self.layers.as_ref().is_some_and(|layers| layers.holds_input())
            || (!self.is_established() && self.send_queue_len() > 0)
    }

    /// The memory that closing the connection would free.
    pub fn memory_usage(&self) -> MemoryUsage {
        let MemoryUsage { input, output } =
            self.cold_state.as_ref().map(|cold_state| cold_state.external_memory).unwrap_or_default();
        let in_layers = self.layers.as_ref().map_or(0, |layers| layers.charged_input_bytes());
        MemoryUsage {
            input: input + self.recv.charged_bytes() + in_layers,
            output: output + self.send_queues().map(SendQueue::owned_len).sum::<usize>(),
        }
    }

    /// The number of bytes sent and received, from an arbitrary origin. Input is not counted while sends are
    /// stalled.
    pub fn transferred_bytes(&mut self) -> u64 {
        self.cold_state_mut().transferred_bytes
    }

    /// Updates the memory that other modules hold for this connection, which [`memory_usage`](Self::memory_usage) includes.
    pub fn update_external_memory(
        &mut self,
        direction: Direction,
        previous: usize,
        current: usize,
        buffers: &mut Buffers,
    ) {
        let MemoryUsage { input, output } = &mut self.cold_state_mut().external_memory;
        let bytes = if direction == Direction::Input { input } else { output };
        *bytes = bytes.saturating_sub(previous).saturating_add(current);
        // Unlike a write, this growth has been charged already.
        let growth = current.saturating_sub(previous);
        if direction == Direction::Output
            && growth > 0
            && memory::usage_above(PressureLevel::Critical) > growth as isize
        {
            self.check_memory(growth, buffers);
        }
    }

    /// Ends a trim period, and frees the capacity that was unused in it.
    pub fn trim(&mut self) {
        self.recv.trim();
        self.send.wire_mut().trim();
        if let Some(layers) = &mut self.layers {
            layers.trim();
        }
    }

    /// Called when input arrives under memory pressure. A client that holds no memory is starting a new request,
    /// which is deferred.
    #[cold]
    pub(super) fn check_admission(&mut self) {
        let level = if self.recv.exchange() == ExchangeState::Initial {
            PressureLevel::Medium
        } else {
            PressureLevel::High
        };
        if self.role == ConnRole::Accepted
            && self.is_open()
            && !self.holds_memory()
            && memory::is_pressure_at(level)
        {
            self.set_paused(PauseReasons::ADMISSION, true);
        }
    }

    /// One batch of tasks can write too much to wait for a review. `additional` bytes are about to be written.
    #[inline]
    pub(super) fn check_memory(&mut self, additional: usize, buffers: &mut Buffers) {
        if memory::is_pressure_at(PressureLevel::Critical)
            && self.accepts_writes()
            && self.limited_send_queue_len(0).max(additional) > self.options.high_water
        {
            self.abort(CloseReason::MemoryLimit(memory::buffer_budget()), buffers);
        }
    }
}
