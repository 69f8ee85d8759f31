//! Resets the streams of a task that fails or is cancelled, so that their peers do not see a complete stream.
//!
//! A task usually drops its streams before it returns its error. FIN is sent only at the end of the turn,
//! so the halves that are dropped during a poll are recorded, and classified when the poll ends.
//! tokio does not show how its own tasks end, so theirs end as a `tokio::net::TcpStream` would.

use std::any::type_name;
use std::cell::RefCell;
use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::mem::discriminant;

use super::slot::{ShutdownStage, StreamSlot, WaiterRole};
use super::streams::{DroppedHalf, PollEnd, Streams};
use crate::CloseReason;

impl PollEnd {
    /// `Failed` if a future's `value` is the `Err` of any `Result`.
    ///
    /// Stable Rust has no trait that picks out every `Result<_, _>` among generic types, and `Any` needs
    /// one concrete `'static` type. So this compares the type's name and its discriminant with those of a
    /// known `Err`. Neither has a guaranteed form, which is why neither is spelled out here.
    pub fn of_value<T>(value: &T) -> Self {
        let (error, hasher) = (Err::<(), ()>(()), RandomState::new());
        let is_error = type_name::<T>().split('<').next() == type_name::<Result<(), ()>>().split('<').next()
            && hasher.hash_one(discriminant(value)) == hasher.hash_one(discriminant(&error));
        if is_error { Self::Failed } else { Self::Ok }
    }
}

/// Ends a poll. `classify` is called only if any stream was dropped during it.
#[inline]
pub(super) fn end_poll(streams: &RefCell<Streams>, classify: impl FnOnce() -> PollEnd) {
    let dropped = streams.borrow_mut().end_poll();
    if let Some(dropped) = dropped {
        fail_unfinished(streams, &dropped, classify());
    }
}

/// Calls `drop_futures`. The streams that those hold count as a cancelled task's.
pub(super) fn drop_as_cancelled(streams: &RefCell<Streams>, drop_futures: impl FnOnce()) {
    let earlier = streams.borrow().dropped.len();
    drop_futures();
    streams.borrow_mut().dropped.iter_mut().skip(earlier).for_each(|half| half.end = PollEnd::Cancelled);
}

fn fail_unfinished(streams: &RefCell<Streams>, dropped: &[DroppedHalf], mut end: PollEnd) {
    if end == PollEnd::Ok && dropped.iter().all(|half| half.end == PollEnd::Ok) {
        return;
    }
    let is_drained =
        |slot: &StreamSlot| slot.shutdown_stage() == ShutdownStage::Drained && slot.is_only_reading;
    if end == PollEnd::Failed
        && dropped.iter().any(|half| streams.borrow_mut().get(half.key).is_some_and(|slot| is_drained(slot)))
    {
        end = PollEnd::ShutDown;
    }
    let is_reader = |half: &&DroppedHalf| half.role == WaiterRole::Reader;
    let readers: HashSet<_> = dropped.iter().filter(is_reader).map(|half| half.key.conn).collect();
    for half in dropped {
        let (key, end) = (half.key, half.end.max(end));
        let is_unfinished = |slot: &StreamSlot| match end {
            PollEnd::Ok => false,
            // A request that was being forwarded to another server may be incomplete.
            PollEnd::ShutDown => slot.has_written_last && !is_drained(slot),
            PollEnd::Cancelled => {
                !slot.is_only_reading || slot.relay_index().is_some() || !readers.contains(&key.conn)
            }
            PollEnd::Failed | PollEnd::Panicked => true,
        };
        let mut streams = streams.borrow_mut();
        let Some(slot) = streams.get(key).filter(|slot| is_unfinished(slot)) else { continue };
        if half.role == WaiterRole::Reader {
            // Another task may still be writing, so the reset waits until that half is dropped.
            slot.cold_state().has_reader_failed = true;
            continue;
        }
        drop(streams);
        let reason = if end == PollEnd::Panicked { CloseReason::Panic } else { CloseReason::Aborted };
        key.conn.with(|conn| conn.fail(reason));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_err_of_a_result_is_a_failure() {
        let borrowed = String::from("cause");
        assert!(PollEnd::of_value(&Err::<Vec<u8>, &str>(&borrowed)) == PollEnd::Failed);
        assert!(PollEnd::of_value(&Err::<(), _>(std::io::Error::other("cause"))) == PollEnd::Failed);
        assert!(PollEnd::of_value(&Ok::<_, ()>(Err::<(), ()>(()))) == PollEnd::Ok);
        assert!(PollEnd::of_value(&Some(Err::<(), ()>(()))) == PollEnd::Ok);
        assert!(PollEnd::of_value(&1_isize) == PollEnd::Ok);
    }
}
