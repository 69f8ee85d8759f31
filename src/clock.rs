//! A loop's time: nanoseconds on the monotonic clock, or on a manual clock that a test advances.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Nanoseconds since a [`Clock`] was created. Arithmetic saturates, so overflow gives [`Time::NEVER`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(u64);

impl Time {
    /// A deadline that has always expired.
    pub const ZERO: Self = Self(0);
    /// A deadline that never expires.
    pub const NEVER: Self = Self(u64::MAX);
}

#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000_000).saturating_add(duration.subsec_nanos().into())
}

/// A 32-bit timestamp in milliseconds. It wraps after 49 days.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WrappingMillis(u32);

impl WrappingMillis {
    #[inline]
    pub fn new(time: Time) -> Self {
        Self((time.0 / 1_000_000) as u32)
    }

    /// The latest time up to `now` that has this value.
    pub fn to_time(self, now: Time) -> Time {
        let age = Self::new(now).0.wrapping_sub(self.0);
        Time(now.0 - now.0 % 1_000_000) - Duration::from_millis(age.into())
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Clock {
    origin: Instant,
    manual: Option<Arc<AtomicU64>>,
}

impl Clock {
    pub fn monotonic() -> Self {
        Self { origin: Instant::now(), manual: None }
    }

    /// A clock that advances only when it is [set](Self::set). Its clones share its time.
    pub fn manual() -> Self {
        Self { origin: Instant::now(), manual: Some(Arc::default()) }
    }

    pub fn is_manual(&self) -> bool {
        self.manual.is_some()
    }

    /// Moves a manual clock forward to `time`.
    pub fn set(&self, time: Time) {
        if let Some(manual) = &self.manual {
            manual.fetch_max(time.0, Relaxed);
        }
    }

    #[inline]
    pub fn now(&self) -> Time {
        #[cfg(test)]
        tests::CLOCK_READ_COUNT.set(tests::CLOCK_READ_COUNT.get() + 1);
        match &self.manual {
            None => self.time_of(Instant::now()),
            Some(manual) => Time(manual.load(Relaxed)),
        }
    }

    #[inline]
    pub fn time_of(&self, instant: Instant) -> Time {
        Time::ZERO + instant.saturating_duration_since(self.origin)
    }

    pub fn instant(&self) -> Instant {
        self.instant_of(self.now())
    }

    #[inline]
    pub fn instant_of(&self, time: Time) -> Instant {
        self.origin + (time - Time::ZERO)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use crate::{EventLoop, local};

    thread_local! {
        pub static CLOCK_READ_COUNT: Cell<u64> = const { Cell::new(0) };
    }

    #[test]
    fn metrics_and_stall_reports_do_not_read_the_clock_per_task() {
        let mut event_loop = EventLoop::builder().build_local().unwrap();
        (0..6400).for_each(|_| local::execute(|| ()).unwrap());
        while event_loop.handle().pending_tasks() > 0 {
            event_loop.turn(Duration::ZERO).unwrap();
        }
        assert!((1..=6400 / 16).contains(&CLOCK_READ_COUNT.get()), "{} readings", CLOCK_READ_COUNT.get());
    }
}
