//! Per-connection work that calls back into the handler: timers, deferred replies and blocking calls. Also
//! `drain`, which waits for such work.

use std::io;
use std::time::Duration;

use super::conn::Conn;
use super::conn_mut::Attachment;
use super::guard::OutputGuard;
use super::handler::Handler;
use super::id::ConnId;
use super::reactor::Reactor;
use crate::error::Error;
use crate::stream::CloseReason;
use crate::task::{
    JobBody, JobTrigger, LocalTaskHandle, OneShot, Refusal, Rejected, RepeatMode, Repeating, Reply,
    ReplyError, Scheduler, Status, When,
};

struct CancelOnClose(LocalTaskHandle);

impl Attachment for CancelOnClose {
    fn is_spent(&self) -> bool {
        self.0.status() != Status::Pending
    }

    fn on_new_handler(&self) {
        self.0.cancel();
    }
}

impl Drop for CancelOnClose {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl ConnId {
    /// Queues `task`, which gets the connection's handler, or the one of type `H` that this wraps.
    ///
    /// It runs as a callback, so never inside the caller's, and tasks run in order. The connection does
    /// not close by itself before that. If it is closed meanwhile, or has no such handler, `task` is dropped.
    ///
    /// Returns false if the connection has begun to close, or belongs to another loop.
    pub fn execute<H: Handler>(self, task: impl FnOnce(&mut H, &mut Conn<'_>) + 'static) -> bool {
        let guard = self.with(|conn| conn.get(|state| !state.is_closing()).then(|| conn.output_guard()));
        guard.flatten().is_some_and(|guard| {
            Scheduler::in_task().post(move || _ = Reactor::in_task().call_back(guard.id(), task)).is_ok()
        })
    }
}

/// The closures here get the connection's handler as their first argument. Write its type as `&mut Self`. A
/// type that is neither the handler's nor [inside it](Handler::inner_handler) causes a panic, which names
/// both types, by the end of the callback.
impl Conn<'_> {
    /// Runs `task` later, unless the connection has closed by then.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use ringloop::{Conn, Handler};
    /// struct Login {
    ///     done: bool,
    /// }
    ///
    /// impl Handler for Login {
    ///     fn on_open(&mut self, conn: &mut Conn<'_>) {
    ///         conn.schedule(Duration::from_secs(5), |this: &mut Self, conn| {
    ///             if !this.done {
    ///                 conn.close();
    ///             }
    ///         });
    ///     }
    /// #   fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize { data.len() }
    /// }
    /// ```
    #[track_caller]
    pub fn schedule<H: Handler>(
        &mut self,
        when: impl Into<When>,
        task: impl FnOnce(&mut H, &mut Conn<'_>) + 'static,
    ) -> LocalTaskHandle {
        let id = self.id;
        self.schedule_attached::<H>(when.into(), OneShot(move || _ = Reactor::in_task().call_back(id, task)))
            .unwrap_or_else(|_| LocalTaskHandle::cancelled())
    }

    /// Runs `task` every `period`, counted from the end of each run, until the connection closes.
    ///
    /// # Errors
    /// If `period` is zero.
    #[track_caller]
    pub fn schedule_repeating<H: Handler>(
        &mut self,
        period: Duration,
        mut task: impl FnMut(&mut H, &mut Conn<'_>) + 'static,
    ) -> Result<LocalTaskHandle, Error> {
        let id = self.id;
        let closure = move || _ = Reactor::in_task().call_back(id, &mut task);
        Ok(self.schedule_attached::<H>(
            period.into(),
            Repeating { mode: RepeatMode::FixedDelay, period, closure },
        )?)
    }

    #[track_caller]
    fn schedule_attached<H: Handler>(
        &mut self,
        when: When,
        work: impl JobBody<Output = ()>,
    ) -> Result<LocalTaskHandle, Refusal> {
        Reactor::in_task().assert_handler_is::<H>(self.id);
        let handle =
            Scheduler::submit(JobTrigger::Timer(when), work).map_err(|rejected| rejected.reason())?;
        let guard = Box::new(CancelOnClose(handle.share()));
        if !self.get(|state| state.has_notified_close()) {
            self.with(|conn| conn.attach(guard));
        }
        Ok(handle)
    }

    /// Defers a reply that is computed elsewhere, such as on another loop or thread.
    ///
    /// Sending a value through the [`Reply`] runs `then` with it, on this loop. Until then the connection
    /// holds an [`OutputGuard`]. A `Reply` that is dropped, and neither sent nor [cancelled](Reply::cancel),
    /// resets the connection after its send queue, so that the peer cannot mistake a later reply for this
    /// one.
    ///
    /// Replies are delivered in the order that they are sent. To answer requests in order, pause reading
    /// until `then` runs.
    #[track_caller]
    pub fn defer<H: Handler, T: Send + 'static>(
        &mut self,
        then: impl FnOnce(&mut H, &mut Conn<'_>, T) + 'static,
    ) -> Reply<T> {
        let guard = self.guard_for_handler::<H>();
        Scheduler::in_task().defer(move |result| match result {
            Ok(value) => deliver_reply(guard, value, then),
            Err(ReplyError::Cancelled) => {}
            Err(ReplyError::Dropped) => guard.fail(CloseReason::ReplyDropped),
            Err(ReplyError::Panicked) => guard.fail(CloseReason::Panic),
        })
    }

    /// Runs `work` on the blocking pool, and then `then` with its result, on this loop. Meanwhile the
    /// connection stays open as for [`defer`](Self::defer). A panic in `work` resets it.
    ///
    /// # Errors
    /// Returns `work` if the pool's queue is full.
    #[track_caller]
    pub fn spawn_blocking<H: Handler, T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &mut self,
        work: F,
        then: impl FnOnce(&mut H, &mut Conn<'_>, T) + 'static,
    ) -> Result<(), Rejected<F>> {
        let guard = self.guard_for_handler::<H>();
        Scheduler::in_task().spawn_blocking(work, move |result| match result {
            Ok(value) => deliver_reply(guard, value, then),
            Err(error) => {
                log::error!("blocking work of {:?} failed: {error}", guard.id());
                guard.fail(CloseReason::Panic);
            }
        })
    }

    /// Runs `then` once the kernel has everything that was written so far, or with the error if the
    /// connection ends first. It comes before `on_close`, and calls keep their order. Meanwhile the
    /// connection stays open as for [`defer`](Self::defer).
    #[track_caller]
    pub fn when_flushed<H: Handler>(
        &mut self,
        then: impl FnOnce(&mut H, &mut Conn<'_>, io::Result<()>) + 'static,
    ) {
        let guard = self.guard_for_handler::<H>();
        let then = Box::new(move |result| {
            Reactor::in_task().call_closure(guard.id(), |handler, conn| then(handler, conn, result));
        });
        self.with(|conn| conn.when_flushed(then));
    }

    #[track_caller]
    fn guard_for_handler<H: Handler>(&mut self) -> OutputGuard {
        Reactor::in_task().assert_handler_is::<H>(self.id);
        self.output_guard()
    }

    /// Closes the connection between requests. This is the default of [`Handler::on_eof`] and
    /// [`Handler::on_shutdown`].
    ///
    /// Reading stops when no request is partly read and the peer has been silent for 100 ms, or for 500 ms if
    /// it has had no reply. EOF follows once no [`OutputGuard`] is held. A peer that keeps sending is served
    /// for 500 ms and up to the next reply; if it sends more, it gets what was written and then a reset.
    /// [Linked](Self::link) connections stay open until one side closes.
    pub fn drain(&mut self) {
        let is_at_eof = self.is_at_eof;
        self.with(|conn| if is_at_eof { conn.state.drain_at_eof() } else { conn.state.drain() });
    }
}

/// A reply whose handler has been replaced is lost, like one that was dropped.
fn deliver_reply<H: Handler, T>(guard: OutputGuard, value: T, then: impl FnOnce(&mut H, &mut Conn<'_>, T)) {
    if !Reactor::in_task().call_back(guard.id(), |handler, conn| then(handler, conn, value)) {
        guard.fail(CloseReason::ReplyDropped);
    }
}
