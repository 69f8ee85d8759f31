//! A connection's timers: the idle periods, and the timeout of its current [`WaitReason`].
//!
//! Activity is recorded as flags and timestamped at the next [`Timeouts::update`], so a connection with no active
//! timer never reads the clock.

use std::mem;
use std::time::Duration;

use super::options::{Idle, IdleKind, Options};
use crate::clock::Time;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(super) struct Activity: u8 {
        /// Bytes arrived, or an automatic read pause ended.
        const READ = 1;
        const WRITE = 1 << 1;
        /// The current [`WaitReason`] made progress.
        const PROGRESS = 1 << 2;
        /// The deadline may have moved for another reason.
        const OTHER = 1 << 3;
    }
}

/// What a connection waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum WaitReason {
    #[default]
    None,
    Handshake,
    /// A client's handshake, during a shutdown.
    ShutdownHandshake,
    /// The rest of a frame that a layer has begun.
    Frame,
    /// Space in the socket send buffer, within `write_timeout`.
    Write,
    /// Space in the socket send buffer, within `close_timeout`.
    Close,
    /// The peer's reply in a layer's closing handshake.
    CloseReply,
    /// The peer's EOF, after ours.
    Linger,
    /// The peer's acknowledgement of the last byte.
    Delivery,
    /// The socket has failed, and a paused handler has not consumed the input that preceded the error.
    Resume,
}

#[derive(Clone, Copy, Default)]
struct IdlePeriod {
    started_at: Time,
    has_fired: bool,
    /// How much output the peer had acknowledged when this period began, if more was queued for it.
    acknowledged_bytes: Option<i64>,
    pending_event: Option<Idle>,
}

#[derive(Default)]
pub(super) struct Timeouts {
    pending_activity: Activity,
    idle: Option<[IdlePeriod; 3]>,
    /// The number of bytes that the kernel has accepted, from an arbitrary origin.
    sent_bytes: i64,
    wait: WaitReason,
    wait_started_at: Time,
    last_progress: Time,
    /// When the unacknowledged byte count was last polled.
    last_check: Time,
    unacknowledged: Option<usize>,
}

impl Timeouts {
    #[inline]
    pub fn is_running(&self) -> bool {
        self.idle.is_some() || self.wait != WaitReason::None
    }

    /// Whether the handshake timeout is the only active timer.
    pub fn is_only_for_handshake(&self) -> bool {
        self.wait == WaitReason::Handshake && self.idle.is_none()
    }

    #[inline]
    pub fn record_activity(&mut self, activity: Activity) {
        self.pending_activity |= activity;
        if activity.contains(Activity::PROGRESS) {
            self.unacknowledged = None;
        }
    }

    pub fn restart_idle(&mut self, options: &Options) {
        self.idle = options.has_idle_period().then(Default::default);
        self.record_activity(Activity::READ | Activity::WRITE);
    }

    #[inline]
    pub fn needs_update(&self, wait: WaitReason) -> bool {
        !self.pending_activity.is_empty() || self.wait != wait
    }

    /// Whether `unacknowledged` holds a sample for `wait` to compare the next one with.
    pub fn has_ack_sample(&self, wait: WaitReason) -> bool {
        self.wait == wait && self.unacknowledged.is_some()
    }

    pub fn update(&mut self, now: Time, wait: WaitReason) {
        let pending_activity = mem::take(&mut self.pending_activity);
        if mem::replace(&mut self.wait, wait) != wait {
            self.wait_started_at = now;
            self.last_progress = now;
            self.last_check = now;
            self.unacknowledged = None;
        }
        if pending_activity.contains(Activity::PROGRESS)
            || (matches!(wait, WaitReason::ShutdownHandshake | WaitReason::Frame)
                && pending_activity.contains(Activity::READ))
        {
            self.last_progress = now;
            self.last_check = now;
        }
        let activities = [Activity::READ, Activity::WRITE, Activity::READ | Activity::WRITE];
        for (period, activity) in self.idle.iter_mut().flatten().zip(activities) {
            if pending_activity.intersects(activity) {
                *period = IdlePeriod { started_at: now, ..IdlePeriod::default() };
            }
        }
    }

    #[inline]
    pub fn on_sent(&mut self, byte_count: usize) {
        self.sent_bytes += byte_count as i64;
    }

    pub fn last_progress(&self) -> Time {
        self.last_progress
    }

    /// When to poll the socket next. The interval doubles from `shortest` up to `longest`.
    pub fn next_check(&self, shortest: Duration, longest: Duration) -> Time {
        self.last_check + (self.last_check - self.wait_started_at).max(shortest).min(longest)
    }

    /// Records the unacknowledged byte count. No event occurs while a slow peer reads from a large socket send
    /// buffer, so a change in `bytes` is the only evidence of progress.
    pub fn on_unacknowledged(&mut self, now: Time, bytes: usize) {
        let has_progressed = match self.unacknowledged.replace(bytes) {
            // `bytes == 0`: restart the timeout, since the delay is local.
            _ if bytes == 0 && matches!(self.wait, WaitReason::Write | WaitReason::Close) => true,
            Some(before) => before != bytes,
            None => bytes > 0,
        };
        self.last_check = now;
        self.record_activity(Activity::OTHER);
        if has_progressed {
            self.last_progress = now;
        }
    }

    pub fn idle_deadline(&self, kind: IdleKind, options: &Options) -> Time {
        match (&self.idle, options.idle[kind as usize]) {
            (Some(idle), Some(period)) => idle[kind as usize].started_at + period,
            _ => Time::NEVER,
        }
    }

    /// Counts the peer as active at `time`.
    pub fn postpone_idle(&mut self, kind: IdleKind, time: Time) {
        if let Some(idle) = &mut self.idle
            && idle[kind as usize].started_at < time
        {
            idle[kind as usize] = IdlePeriod { started_at: time, ..IdlePeriod::default() };
        }
    }

    /// Starts the next idle period, and queues an event for the expired one.
    ///
    /// A ping sent for the first event is queued behind earlier output, and the peer cannot reply until it has read
    /// that. So further `Read` and `All` events are suppressed while the peer is acknowledging such output.
    pub fn expire_idle(&mut self, kind: IdleKind, now: Time, unacknowledged: usize, has_queued_output: bool) {
        let Some(idle) = &mut self.idle else { return };
        let period = &mut idle[kind as usize];
        let acknowledged_bytes = self.sent_bytes - unacknowledged as i64;
        let is_peer_reading = kind != IdleKind::Write
            && period.acknowledged_bytes.is_some_and(|previous| acknowledged_bytes > previous);
        *period = IdlePeriod {
            started_at: now,
            has_fired: true,
            acknowledged_bytes: (has_queued_output || unacknowledged > 0).then_some(acknowledged_bytes),
            pending_event: (!is_peer_reading).then_some(Idle { kind, first: !period.has_fired }),
        };
    }

    #[inline]
    pub fn has_pending_idle_event(&self) -> bool {
        self.idle.iter().flatten().any(|period| period.pending_event.is_some())
    }

    pub fn take_idle_event(&mut self) -> Option<Idle> {
        self.idle.iter_mut().flatten().find_map(|period| period.pending_event.take())
    }
}
