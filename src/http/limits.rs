//! A connection's limits, and the stopwatches that measure time against them.

use std::io;
use std::time::{Duration, Instant};

use crate::{IdleKind, Options};

/// How long a timeout is postponed while input is waiting to be read.
const UNREAD_INPUT_DELAY: Duration = Duration::from_millis(10);

/// The values behind the setters of [`Http`](super::Http). [`Duration::MAX`] is no limit.
#[derive(Clone, Copy, Debug)]
pub(super) struct HttpLimits {
    pub head: Duration,
    pub idle: Duration,
    pub body: Duration,
    pub send: Duration,
    /// The periods of [`Options::idle`], by kind.
    pub idle_periods: [Duration; 3],
    /// The receive window of an HTTP/2 stream.
    pub stream_window: usize,
}

impl Default for HttpLimits {
    fn default() -> Self {
        Self {
            head: Duration::from_secs(30),
            idle: Duration::from_secs(75),
            body: Duration::from_secs(60),
            send: Duration::from_secs(60),
            idle_periods: [Duration::MAX; 3],
            stream_window: usize::MAX,
        }
    }
}

const IDLE_KINDS: [IdleKind; 3] = [IdleKind::Read, IdleKind::Write, IdleKind::All];

impl HttpLimits {
    /// These limits, lowered to those in the user's `options`.
    pub fn within(self, options: &Options) -> Self {
        let idle_periods = IDLE_KINDS.map(|kind| options.idle_period(kind).unwrap_or(Duration::MAX));
        let [read, write, all] = idle_periods;
        let send = self.send.min(write).min(all).min(options.get_write_timeout().unwrap_or(Duration::MAX));
        Self { idle: self.idle.min(read), body: self.body.min(read), send, idle_periods, ..self }
    }

    /// The options of a connection while it speaks HTTP. The connection itself enforces `send`. A TLS client may
    /// close without `close_notify`, since EOF never marks the end of a request.
    pub fn apply_to(&self, options: Options) -> Options {
        let options =
            IDLE_KINDS.into_iter().fold(options, |options, kind| options.idle(kind, Duration::ZERO));
        options
            .write_timeout(if self.send == Duration::MAX { Duration::ZERO } else { self.send })
            .allow_truncation(true)
    }
}

/// The start of a wait. It is set by the first check that finds the wait in progress.
#[derive(Default)]
pub(super) struct Stopwatch(Option<Instant>);

impl Stopwatch {
    pub fn started_at(start: Instant) -> Self {
        Self(Some(start))
    }

    pub fn restart(&mut self) {
        self.0 = None;
    }
}

/// One check of a connection's stopwatches, which also finds when the next is due.
pub(super) struct DeadlineCheck {
    now: Instant,
    /// Whether the client has sent something that hyper is about to see.
    has_unread: bool,
    next: Option<Instant>,
}

impl DeadlineCheck {
    pub fn new(now: Instant, has_unread: bool) -> Self {
        Self { now, has_unread, next: None }
    }

    pub fn next(&self) -> Option<Instant> {
        self.next
    }

    /// Runs `stopwatch` while `is_waiting`, and returns whether it has reached `limit`.
    #[inline]
    pub fn has_elapsed(&mut self, stopwatch: &mut Stopwatch, is_waiting: bool, limit: Duration) -> bool {
        if !is_waiting || limit == Duration::MAX {
            stopwatch.restart();
            return false;
        }
        let Some(deadline) = stopwatch.0.get_or_insert(self.now).checked_add(limit) else { return false };
        if deadline > self.now {
            self.schedule_check(deadline);
        }
        deadline <= self.now
    }

    /// [`has_elapsed`](Self::has_elapsed) for a wait that unread input might end.
    #[inline]
    pub fn has_timed_out(&mut self, stopwatch: &mut Stopwatch, is_waiting: bool, limit: Duration) -> bool {
        let has_elapsed = self.has_elapsed(stopwatch, is_waiting, limit);
        if has_elapsed && self.has_unread {
            self.schedule_check(self.now + UNREAD_INPUT_DELAY);
        }
        has_elapsed && !self.has_unread
    }

    fn schedule_check(&mut self, deadline: Instant) {
        self.next = Some(self.next.map_or(deadline, |next| next.min(deadline)));
    }
}

pub(super) fn body_timeout_error(limit: Duration) -> io::Error {
    make_timeout_error(format!("no part of the request body received within body_read_timeout ({limit:?})"))
}

pub(super) fn make_timeout_error(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, message)
}
