//! The handler behind a stream: it stores each event in the slot, and wakes the task that waits for it.

use super::runtime::Runtime;
use super::slot::{ALL_ROLES, OutputState, ShutdownStage, StreamPhase, StreamSlot, WaiterRole};
use super::stream_id::{READ_AHEAD, StreamId, reported_len};
use crate::extension::{DRAIN_GRACE, Direction};
use crate::{CloseReason, Conn, Endpoint, Error, Handler, Idle, Options, local};

/// Begins to connect on this thread's loop.
pub(super) fn dial(endpoint: impl Endpoint, options: Options) -> Result<StreamId, Error> {
    let streams = &Runtime::current()?.streams;
    let index = streams.borrow().slots.vacant_key();
    let conn = local::connect_with(endpoint, options.task_owned(), Bridge { index, deliver: None })?;
    streams.borrow_mut().slots.insert(StreamSlot::dialled(conn));
    Ok(StreamId::new(index, conn))
}

pub(super) struct Bridge {
    index: usize,
    /// Takes an accepted stream once it is open.
    deliver: Option<Box<dyn FnOnce(StreamId)>>,
}

impl Bridge {
    pub fn accepted(deliver: impl FnOnce(StreamId) + 'static) -> Self {
        Self { index: usize::MAX, deliver: Some(Box::new(deliver)) }
    }

    fn id(&self, conn: &Conn<'_>) -> StreamId {
        StreamId::new(self.index, conn.id())
    }
}

impl Handler for Bridge {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        if let Some(deliver) = self.deliver.take() {
            self.index =
                Runtime::in_task().streams.borrow_mut().slots.insert(StreamSlot::accepted(conn.id()));
            return deliver(self.id(conn));
        }
        self.id(conn).update_and_wake([WaiterRole::Writer], |slot| {
            if slot.phase == StreamPhase::Connecting {
                slot.phase = StreamPhase::Unclaimed;
            }
        });
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let runtime = Runtime::in_task();
        let (previous_len, reader) = {
            let slot = &mut runtime.streams.borrow_mut().slots[self.index];
            let previous_len = slot.buffered_input_len();
            slot.input.get_or_insert_with(|| runtime.pool.take()).append(data);
            slot.on_input();
            (previous_len, slot.take_waiter(WaiterRole::Reader))
        };
        let buffered_len = previous_len + data.len();
        if reported_len(buffered_len) > 0 {
            conn.update_external_memory(Direction::Input, reported_len(previous_len), buffered_len);
        }
        if buffered_len >= READ_AHEAD {
            conn.pause_reading();
        }
        reader.wake();
        data.len()
    }

    fn on_eof(&mut self, conn: &mut Conn<'_>, _: &[u8]) {
        self.id(conn).update_and_wake([WaiterRole::Reader, WaiterRole::Watcher], |slot| slot.has_eof = true);
    }

    fn on_writability(&mut self, conn: &mut Conn<'_>, writable: bool) {
        if writable {
            self.id(conn).update_and_wake([WaiterRole::Writer], |_| ());
        }
    }

    fn on_idle(&mut self, conn: &mut Conn<'_>, idle: Idle) {
        let id = self.id(conn);
        id.with(|slot| slot.on_idle(idle));
        if let Some(role) = id.with(|slot| slot.timed_out()).flatten() {
            id.update_and_wake([role], |_| ());
        }
    }

    fn on_shutdown(&mut self, conn: &mut Conn<'_>) {
        let (id, mut guard) = (self.id(conn), Some(conn.output_guard()));
        let mut is_unclaimed = false;
        id.update_and_wake(ALL_ROLES, |slot| {
            is_unclaimed = slot.phase == StreamPhase::Unclaimed;
            slot.cold_state().shutdown = ShutdownStage::Begun;
            slot.cold_state().guard = guard.take_if(|_| slot.output != OutputState::Dropped);
        });
        if is_unclaimed {
            conn.schedule(2 * DRAIN_GRACE, move |_: &mut Self, conn| {
                if id.with(|slot| slot.phase == StreamPhase::Unclaimed) == Some(true) {
                    conn.abort();
                }
            });
        }
    }

    fn on_drained(&mut self, conn: &mut Conn<'_>) {
        self.id(conn).update_and_wake([WaiterRole::Reader, WaiterRole::Watcher], |slot| {
            slot.cold_state().shutdown = ShutdownStage::Drained
        });
    }

    fn on_close(&mut self, conn: &mut Conn<'_>, reason: CloseReason) {
        let id = self.id(conn);
        id.update_and_wake(ALL_ROLES, |slot| {
            // Discard the input of an aborted request: it must not be served, and the budget needs its memory.
            let is_aborted = matches!(
                (&reason, slot.phase),
                (CloseReason::MemoryLimit(_), _) | (CloseReason::Aborted, StreamPhase::Unclaimed)
            );
            if is_aborted && slot.input.take().is_some() {
                slot.has_eof = false;
            }
            slot.cold_state().close_reason = Some(reason);
        });
        id.with_streams(|streams| streams.remove_if_unused(id.index()));
    }
}
