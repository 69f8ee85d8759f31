//! A timerfd that ends a selector's wait at a deadline.
//!
//! A timerfd has nanosecond resolution on every kernel and, unlike the `epoll_wait` timeout, no timer slack.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};

use crate::clock::{Clock, Time};
use crate::counters::Counters;

pub(crate) struct TimerFd {
    fd: OwnedFd,
    clock: Clock,
    counters: Arc<Counters>,
    armed_deadline: Time,
}

impl TimerFd {
    pub fn new(clock: Clock, counters: Arc<Counters>) -> io::Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        Ok(Self { fd, clock, counters, armed_deadline: Time::NEVER })
    }

    /// Arms the timer to expire at or before `deadline`. Returns false if `deadline` has passed.
    ///
    /// An earlier `armed_deadline` is kept: one spurious wake-up costs less than a system call per change.
    pub fn set(&mut self, deadline: Time) -> io::Result<bool> {
        if self.armed_deadline <= deadline {
            return Ok(true);
        }
        let remaining = deadline - self.clock.now();
        if remaining == Duration::ZERO {
            return Ok(false);
        }
        let it_value = Timespec::try_from(remaining).map_err(io::Error::other)?;
        self.counters.system_calls.add(1);
        timerfd_settime(
            &self.fd,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval: Timespec::default(), it_value },
        )?;
        self.armed_deadline = deadline;
        Ok(true)
    }

    /// [`set`](Self::set) for a caller that may not have processed the last expiry yet.
    pub fn set_after_expiry(&mut self, deadline: Time) -> io::Result<bool> {
        if self.armed_deadline != Time::NEVER && self.armed_deadline <= self.clock.now() {
            self.on_expired();
        }
        self.set(deadline)
    }

    /// `timerfd_settime` clears the expiration count, so the descriptor is never read.
    pub fn on_expired(&mut self) {
        self.armed_deadline = Time::NEVER;
    }
}

impl AsFd for TimerFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
