//! Runs tokio's tasks and sleeps in tokio, on behalf of a loop.
//!
//! tokio does not expose when its next timer is due, so only it can sleep for both. It watches the loop's descriptor.

use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, RuntimeMetrics};

use super::budget::yield_now;
use super::tokio_runtime::Tokio;
use crate::extension::{ParkObserver, Parker};

/// tokio returns the thread after this many polls at the earliest. Each batch costs an `epoll_wait`.
const POLLS_PER_BATCH: u32 = 16;

pub(super) struct TokioParker {
    pub tokio: Rc<Tokio>,
    descriptor: AsyncFd<OwnedFd>,
    metrics: RuntimeMetrics,
}

impl TokioParker {
    pub fn new(descriptor: OwnedFd, observer: ParkObserver) -> io::Result<Self> {
        let (mut builder, unpark_observer) = (Builder::new_current_thread(), observer.clone());
        builder.event_interval(POLLS_PER_BATCH);
        builder.on_thread_park(move || observer.on_park());
        builder.on_thread_unpark(move || unpark_observer.on_unpark());
        let tokio = Rc::new(Tokio::on_loop(builder)?);
        #[allow(deprecated, reason = "it trusts `AsRawFd`, and an `OwnedFd` keeps its descriptor")]
        let descriptor = tokio.enter(|| AsyncFd::with_interest(descriptor, Interest::READABLE))?;
        Ok(Self { metrics: tokio.handle.metrics(), tokio, descriptor })
    }
}

impl Parker for TokioParker {
    fn run_ready_tasks(&self, may_continue: &mut dyn FnMut() -> bool) -> bool {
        let run = async {
            // tokio does not expose its queue length, so a new task estimates where that ends. If it runs out
            // of order, the others only wait for the next slice.
            let marker = (self.metrics.num_alive_tasks() > 0).then(|| tokio::spawn(async {}));
            let mut batch_count = 0;
            loop {
                yield_now().await;
                batch_count += 1;
                let is_done =
                    marker.as_ref().is_none_or(|marker| marker.is_finished() && !self.has_ready_tasks());
                if is_done || !may_continue() {
                    return batch_count > 1;
                }
            }
        };
        self.tokio.block_on(run).unwrap_or(false)
    }

    fn has_ready_tasks(&self) -> bool {
        self.metrics.global_queue_depth() > 0
    }

    fn park(&self, register: &mut dyn FnMut(&Waker)) -> bool {
        let mut is_registered = false;
        let parked = self.tokio.block_on(poll_fn(|context| {
            if std::mem::replace(&mut is_registered, true) {
                return Poll::Ready(());
            }
            if self.descriptor.poll_read_ready(context).is_ready() {
                // tokio still gets one batch, so a loop that always has work does not starve it.
                context.waker().wake_by_ref();
            }
            register(context.waker());
            Poll::Pending
        }));
        parked.is_some()
    }

    fn take_readiness(&self) -> bool {
        // The descriptor is edge-triggered and never read, so clearing makes tokio wait for its next event.
        match self.descriptor.poll_read_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(mut readiness)) => {
                readiness.clear_ready();
                true
            }
            Poll::Ready(Err(_)) | Poll::Pending => false,
        }
    }
}
