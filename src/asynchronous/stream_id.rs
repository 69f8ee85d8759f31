//! The operations on a stream, each of which uses both its slot and its connection.

use std::io;
use std::task::{Poll, Waker};

use super::runtime::Runtime;
use super::slot::{ALL_ROLES, OutputState, ShutdownStage, StreamPhase, StreamSlot, WaiterRole};
use super::streams::{SlotKey, Streams};
use crate::extension::{ByteQueue, Direction};
use crate::{CloseReason, Conn, ConnId, Handler};

/// The connection stops being read while this much waits for the stream's reader.
pub(super) const READ_AHEAD: usize = 128 * 1024;

/// How much of `buffered_len` bytes of input the connection is told of. A few are not worth the call.
pub(super) fn reported_len(buffered_len: usize) -> usize {
    if buffered_len >= 16 * 1024 { buffered_len } else { 0 }
}

/// Identifies a stream. It finds nothing on another loop, where its methods return `None`.
#[derive(Clone, Copy, Debug)]
pub(super) struct StreamId {
    index: u32,
    pub conn: ConnId,
}

/// A stream's state, other than its writability.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StreamStatus {
    /// Why the connection has closed, if it has.
    pub close_reason: Option<CloseReason>,
    /// Whether input is buffered. Its arrival wakes only the reader.
    pub has_input: bool,
    /// Whether the peer's EOF has arrived. Input may still be buffered ahead of it.
    pub has_eof: bool,
    /// Whether the loop has begun to shut down.
    pub is_stopping: bool,
}

impl StreamId {
    pub(super) fn new(index: usize, conn: ConnId) -> Self {
        Self { index: index as u32, conn }
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.index as usize
    }

    fn key(self) -> SlotKey {
        SlotKey { index: self.index(), conn: self.conn }
    }

    /// `action` must not run user code.
    #[inline]
    pub(super) fn with_streams<T>(self, action: impl FnOnce(&mut Streams) -> T) -> Option<T> {
        let runtime = Runtime::existing()?;
        let mut streams = runtime.streams.borrow_mut();
        streams.get(self.key())?;
        Some(action(&mut streams))
    }

    /// `action` must not run user code.
    #[inline]
    pub(super) fn with<T>(self, action: impl FnOnce(&mut StreamSlot) -> T) -> Option<T> {
        self.with_streams(|streams| action(&mut streams.slots[self.index()]))
    }

    /// Changes the slot, then wakes those of `roles` that are waiting.
    pub(super) fn update_and_wake<const N: usize>(
        self,
        roles: [WaiterRole; N],
        change: impl FnOnce(&mut StreamSlot),
    ) -> Option<()> {
        let waiters = self.with(|slot| {
            change(slot);
            roles.map(|role| slot.take_waiter(role))
        })?;
        waiters.iter().for_each(|waiter| waiter.wake());
        Some(())
    }

    /// Registers `waker` for `role` if `check` is pending.
    #[inline]
    pub(super) fn poll<T>(
        self,
        role: WaiterRole,
        waker: &Waker,
        check: impl FnOnce(&mut Streams) -> Poll<T>,
    ) -> Option<Poll<T>> {
        let (outcome, _replaced) = self.with_streams(|streams| {
            let outcome = check(streams);
            let slot = &mut streams.slots[self.index()];
            let replaced = if outcome.is_pending() { slot.waiter(role).register(waker) } else { None };
            (outcome, replaced)
        })?;
        Some(outcome)
    }

    /// As [`StreamSlot::poll_read`].
    #[inline]
    pub(super) fn poll_read(
        self,
        waker: &Waker,
        holds_input: bool,
    ) -> Option<Poll<io::Result<Option<Box<ByteQueue>>>>> {
        let mut should_drain = false;
        let outcome = self.poll(WaiterRole::Reader, waker, |streams| {
            let outcome = streams.poll_read(self.index(), holds_input);
            should_drain = streams.should_drain(self.index());
            outcome
        })?;
        if should_drain {
            self.conn.with(|conn| conn.drain());
        }
        let Poll::Ready(Ok(Some(input))) = &outcome else { return Some(outcome) };
        self.conn.with(|conn| conn.charge_task());
        if let taken_len @ 1.. = reported_len(input.len()) {
            Runtime::in_task().owner.run_or_post(move || {
                self.conn.with(|conn| {
                    conn.update_external_memory(Direction::Input, taken_len, 0);
                    if taken_len >= READ_AHEAD {
                        conn.resume_reading();
                    }
                });
            });
        }
        Some(outcome)
    }

    /// Calls `write` once the connection is writable. `write` returns `None` if the connection refuses it.
    #[inline]
    pub(super) fn poll_write<T>(
        self,
        waker: &Waker,
        write: impl FnOnce(&mut Conn<'_>) -> Option<T>,
    ) -> Option<Poll<io::Result<T>>> {
        let written = self.conn.with(|conn| {
            conn.charge_task();
            if conn.is_writable() { write(conn) } else { None }
        });
        if written.is_none() && self.is_unreachable() {
            return None;
        }
        self.poll(WaiterRole::Writer, waker, |streams| {
            if let Some(Some(written)) = written {
                streams.on_written(self.index());
                return Poll::Ready(Ok(written));
            }
            let slot = &mut streams.slots[self.index()];
            if matches!(slot.output, OutputState::Closing | OutputState::Closed) {
                let message = "the stream was shut down for writing";
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, message)));
            }
            slot.output = OutputState::Interrupted;
            slot.poll_failure(WaiterRole::Writer)
        })
    }

    /// Records a write that returned `Pending`, for example because the task's budget was exhausted.
    pub(super) fn interrupt_write(self) {
        self.with(|slot| {
            if slot.output == OutputState::Open {
                slot.output = OutputState::Interrupted;
            }
        });
    }

    /// Sends at once. Ready when the kernel has everything, and the FIN if one was asked for. `H` is the
    /// type of the connection's handler.
    pub(super) fn poll_flush<H: Handler>(self, waker: &Waker) -> Option<Poll<io::Result<()>>> {
        let is_flushed = self.conn.with(|conn| {
            conn.try_flush();
            let is_flushed = conn.is_flushed();
            if !is_flushed && self.with(|slot| std::mem::replace(&mut slot.awaits_flush, true)) == Some(false)
            {
                conn.when_flushed(move |_: &mut H, conn, _| self.on_flushed(conn));
            }
            is_flushed
        });
        if is_flushed.is_none() && self.is_unreachable() {
            return None;
        }
        self.poll(WaiterRole::Writer, waker, |streams| {
            let slot = &mut streams.slots[self.index()];
            if is_flushed == Some(true) && slot.output == OutputState::Closing {
                slot.output = OutputState::Closed;
            }
            if is_flushed == Some(true) || slot.output == OutputState::Closed {
                return Poll::Ready(Ok(()));
            }
            slot.poll_failure(WaiterRole::Writer)
        })
    }

    /// Whether a connection that was not found is still open, as it is for a caller inside a layer.
    fn is_unreachable(self) -> bool {
        self.with(|slot| slot.close_reason().is_none()) == Some(true)
    }

    fn on_flushed(self, conn: &Conn<'_>) {
        // More may have been written meanwhile.
        let is_flushed = conn.is_flushed();
        self.update_and_wake([WaiterRole::Writer], |slot| {
            slot.awaits_flush = false;
            if is_flushed && slot.output == OutputState::Closing {
                slot.output = OutputState::Closed;
            }
        });
    }

    /// Flushes, asks for FIN and flushes that.
    pub(super) fn poll_shutdown<H: Handler>(self, waker: &Waker) -> Option<Poll<io::Result<()>>> {
        if self.conn.with(|conn| conn.is_open()) == Some(false) {
            // It has been closed through its `ConnId`, which has asked for FIN already.
            self.end_output();
        }
        let flushed = self.poll_flush::<H>(waker)?;
        if !matches!(flushed, Poll::Ready(Ok(()))) || !self.end_output() {
            return Some(flushed);
        }
        self.conn.with(|conn| conn.shutdown_write());
        self.wake_relay_reader();
        self.poll_flush::<H>(waker)
    }

    /// One side of a relay has ended, so a read that waits through a shutdown may now start the drain.
    fn wake_relay_reader(self) {
        if self.with(|slot| slot.relay_index().is_some()) == Some(true) {
            self.update_and_wake([WaiterRole::Reader], |_| ());
        }
    }

    /// Marks the output as complete. Returns false if it was already.
    fn end_output(self) -> bool {
        self.with(|slot| {
            let was_open = matches!(slot.output, OutputState::Open | OutputState::Interrupted);
            if was_open {
                slot.output = OutputState::Closing;
            }
            was_open
        }) == Some(true)
    }

    /// The stream's status. `waker` is woken when that changes.
    pub fn watch(self, waker: &Waker) -> StreamStatus {
        let mut status = StreamStatus::default();
        self.poll(WaiterRole::Watcher, waker, |streams| {
            let slot = &streams.slots[self.index()];
            status = StreamStatus {
                close_reason: slot.close_reason().cloned(),
                has_input: slot.buffered_input_len() > 0,
                has_eof: slot.has_eof,
                is_stopping: slot.shutdown_stage() > ShutdownStage::NotBegun,
            };
            Poll::<()>::Pending
        });
        status
    }

    pub fn failure(self) -> Option<io::Error> {
        self.with(|slot| slot.failure())?
    }

    /// The half for `role` has been dropped. Whether its task has failed is known only when the current
    /// poll ends, so the drop is recorded for `end_poll`.
    pub(super) fn on_half_dropped(self, role: WaiterRole, is_panicking: bool) {
        let ending = self.with_streams(|streams| {
            let slot = &mut streams.slots[self.index()];
            if is_panicking {
                slot.cold_state().has_reader_failed = true;
            }
            let ending = (slot.output, slot.has_reader_failed(), slot.shutdown_stage());
            if matches!(slot.output, OutputState::Closing | OutputState::Closed) {
                return None;
            }
            streams.on_dropped(self.key(), role);
            Some(ending)
        });
        let Some((output, has_failed, shutdown)) = ending.flatten().filter(|_| role == WaiterRole::Writer)
        else {
            return;
        };
        self.conn.with(|conn| {
            if is_panicking {
                conn.fail(CloseReason::Panic);
            } else if has_failed || output == OutputState::Interrupted {
                conn.fail(CloseReason::Aborted);
            } else if shutdown == ShutdownStage::Drained {
                // The drain knows whether it has discarded input, and so how the connection ends.
            } else {
                conn.shutdown_write();
            }
        });
        let _guard = self.with(|slot| {
            if matches!(slot.output, OutputState::Open | OutputState::Interrupted) {
                slot.output = OutputState::Dropped;
            }
            slot.take_guard()
        });
        self.wake_relay_reader();
    }

    /// Both halves have been dropped. A connection that was never returned to the user is reset.
    pub(super) fn release(self) {
        let released = self.with_streams(|streams| {
            let slot = &mut streams.slots[self.index()];
            let phase = std::mem::replace(&mut slot.phase, StreamPhase::Released);
            let (shutdown, relay_index) = (slot.shutdown_stage(), slot.relay_index());
            let unused = (slot.input.take(), slot.take_guard(), ALL_ROLES.map(|role| slot.take_waiter(role)));
            let relay_index =
                relay_index.and_then(|index| Some(Self::new(index, streams.slots.get(index)?.conn)));
            (phase, shutdown, relay_index, unused, streams.remove_if_unused(self.index()))
        });
        match released {
            Some((StreamPhase::Claimed, ShutdownStage::Drained, ..)) => {}
            Some((StreamPhase::Claimed, ..)) => _ = self.conn.with(|conn| conn.close()),
            _ => _ = self.conn.with(|conn| conn.abort()),
        }
        if let Some((_, _, Some(relay_index), ..)) = released {
            relay_index.wake_relay_reader();
        }
    }
}
