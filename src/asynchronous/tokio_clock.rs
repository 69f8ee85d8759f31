//! tokio on a test loop. With the feature `test-util` its clock is paused, and moves with the loop's.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use tokio::runtime::Builder;
use tokio::sync::Notify;

use super::tokio_runtime::Tokio;
use crate::extension::{ParkObserver, Parker};

pub(super) struct TestParker {
    pub tokio: Rc<Tokio>,
    /// Notified when tokio has no task to run.
    idle: Arc<Notify>,
    #[cfg(feature = "test-util")]
    clock: paused::PausedClock,
}

impl TestParker {
    pub fn new(_observer: ParkObserver) -> io::Result<Self> {
        let (mut builder, idle) = (Builder::new_current_thread(), Arc::<Notify>::default());
        let notifier = idle.clone();
        builder.on_thread_park(move || notifier.notify_waiters());
        #[cfg(feature = "test-util")]
        let clock = paused::PausedClock::new(&mut builder, _observer);
        let tokio = Rc::new(Tokio::on_loop(builder)?);
        Ok(Self {
            #[cfg(feature = "test-util")]
            clock: clock.start(&tokio),
            tokio,
            idle,
        })
    }
}

impl Parker for TestParker {
    fn run_ready_tasks(&self, _: &mut dyn FnMut() -> bool) -> bool {
        #[cfg(feature = "test-util")]
        let catch_up = self.clock.catch_up();
        let idle = &self.idle;
        self.tokio.block_on_any_thread(async {
            #[cfg(feature = "test-util")]
            catch_up.await;
            // The first pass ends with the timers that are due, and the second runs their tasks.
            idle.notified().await;
            idle.notified().await;
        });
        false
    }

    fn has_ready_tasks(&self) -> bool {
        true
    }

    fn park(&self, _: &mut dyn FnMut(&Waker)) -> bool {
        false
    }

    fn take_readiness(&self) -> bool {
        false
    }

    #[cfg(feature = "test-util")]
    fn advance_clock(
        &self,
        target: std::time::Instant,
        register: &(dyn Fn(&Waker) + Sync),
        observer: &ParkObserver,
    ) {
        use std::future::poll_fn;
        use std::task::Poll;

        let Some(deadline) = self.clock.last_tick_by(target) else {
            return observer.set_virtual_time(target);
        };
        // A paused runtime with nothing to do moves its clock to its next timer.
        self.tokio.block_on_any_thread(async {
            let (mut sleep, mut is_registered) = (std::pin::pin!(tokio::time::sleep_until(deadline)), false);
            poll_fn(|context| {
                if std::mem::replace(&mut is_registered, true) {
                    return Poll::Ready(());
                }
                register(context.waker());
                sleep.as_mut().poll(context)
            })
            .await;
        });
    }
}

#[cfg(feature = "test-util")]
mod paused {
    use std::sync::{Arc, OnceLock};
    use std::time::{Duration, Instant};

    use tokio::runtime::Builder;
    use tokio::time;

    use super::Tokio;
    use crate::extension::ParkObserver;

    /// One moment on the loop's clock and on tokio's.
    pub struct PausedClock {
        observer: ParkObserver,
        loop_origin: Instant,
        tokio_origin: Arc<OnceLock<time::Instant>>,
    }

    impl PausedClock {
        pub fn new(builder: &mut Builder, observer: ParkObserver) -> Self {
            let (loop_origin, tokio_origin) = (observer.now(), Arc::<OnceLock<time::Instant>>::default());
            let (origin, unpark_observer) = (tokio_origin.clone(), observer.clone());
            // The task of a timer that tokio has moved to must find the loop's clock there too.
            builder.start_paused(true).on_thread_unpark(move || {
                if let Some(origin) = origin.get() {
                    unpark_observer.set_virtual_time(loop_origin + origin.elapsed());
                }
            });
            Self { observer, loop_origin, tokio_origin }
        }

        pub fn start(self, tokio: &Tokio) -> Self {
            self.tokio_origin.get_or_init(|| tokio.enter(time::Instant::now));
            self
        }

        /// Moves tokio's clock up to the loop's.
        pub fn catch_up(&self) -> impl Future<Output = ()> + Send + use<> {
            let target = *self.tokio_origin.wait() + (self.observer.now() - self.loop_origin);
            async move {
                if target > time::Instant::now() {
                    time::advance(target - time::Instant::now()).await;
                }
            }
        }

        /// The last whole millisecond of tokio's clock by `target`, unless that has passed. Its timers fire at those.
        pub fn last_tick_by(&self, target: Instant) -> Option<time::Instant> {
            let tick = Duration::from_millis((target - self.loop_origin).as_millis() as u64);
            (self.loop_origin + tick > self.observer.now()).then(|| *self.tokio_origin.wait() + tick)
        }
    }
}
