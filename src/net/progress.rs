//! Whether a connection that holds memory is making progress, as seen by successive reviews.

use std::time::Duration;

use super::conn_mut::ConnMut;
use super::id::ConnId;
use crate::clock::Time;
use crate::stream::{MemoryUsage, PauseReasons};
use crate::trim::PAGE;

/// A connection that has moved less than a [`PAGE`] in this time is stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Progress {
    pub id: ConnId,
    pub holdings: MemoryUsage,
    /// The last look at the socket found no progress.
    pub is_idle: bool,
    /// When it began to accumulate its input, and its transferred bytes then.
    upload_start: (Time, u64),
    last_progress: Time,
    last_socket_check: Time,
    // As of `last_progress`, or of the first look at the socket after that.
    transferred_bytes: u64,
    send_queue: Option<usize>,
    /// How many reviews since `last_progress` have found more output than the one before.
    growth_count: usize,
}

impl Progress {
    pub fn new(conn: &mut ConnMut<'_>, now: Time) -> Self {
        Self {
            id: conn.id,
            holdings: conn.state.memory_usage(),
            is_idle: false,
            upload_start: (now, conn.state.transferred_bytes()),
            last_progress: now,
            last_socket_check: now,
            transferred_bytes: conn.state.transferred_bytes(),
            send_queue: None,
            growth_count: 0,
        }
    }

    pub fn update(&mut self, conn: &mut ConnMut<'_>, now: Time) {
        let previous = std::mem::replace(&mut self.holdings, conn.state.memory_usage());
        self.growth_count += usize::from(self.holdings.output > previous.output);
        let has_moved = conn.state.transferred_bytes().abs_diff(self.transferred_bytes) >= PAGE as u64
            || self.holdings.total() + PAGE <= previous.total();
        // The delay is another connection's, or the library's own.
        let is_held_back = [PauseReasons::ADMISSION, PauseReasons::LINKED_CONN, PauseReasons::GUARD]
            .into_iter()
            .any(|cause| conn.state.is_paused_by(cause));
        if has_moved || (is_held_back && conn.state.send_queue_len() == 0) || self.check_socket(conn, now) {
            *self = Self { upload_start: self.upload_start, ..Self::new(conn, now) };
        }
        // It has consumed more than it holds, so this is a later request or a stream.
        if self.transferred_bytes.abs_diff(self.upload_start.1) > 2 * self.holdings.input as u64 {
            self.upload_start = (now, self.transferred_bytes);
        }
    }

    /// Returns whether the peer has read from the kernel's buffer, or has sent input that waits for memory.
    fn check_socket(&mut self, conn: &mut ConnMut<'_>, now: Time) -> bool {
        if now - self.last_socket_check < STALL_TIMEOUT / 8 {
            return false;
        }
        (self.last_socket_check, self.is_idle) = (now, true);
        let status = conn.socket_status();
        self.send_queue.get_or_insert(status.unacknowledged).abs_diff(status.unacknowledged) >= PAGE
            || (status.unread > 0 && conn.state.is_paused_by(PauseReasons::MEMORY) && !conn.state.is_paused())
    }

    pub fn upload_start(&self) -> Time {
        self.upload_start.0
    }

    pub fn is_stalled(&self, now: Time) -> bool {
        self.is_idle && now - self.last_progress >= STALL_TIMEOUT
    }

    /// Whether its output keeps growing while the peer takes none. A writer that heeds the water marks grows once.
    pub fn is_falling_behind(&self) -> bool {
        self.growth_count > 1
    }
}
