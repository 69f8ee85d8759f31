//! A loop's state for its futures. It is made on first use, so other loops pay nothing.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::mem::ManuallyDrop;
use std::rc::{Rc, Weak};
use std::sync::{Arc, PoisonError};
use std::task::Waker;

use slab::Slab;
use tokio::runtime::Handle;

use super::budget;
use super::outcome::end_poll;
use super::schedule::take_refused;
use super::streams::{PollEnd, Streams};
use super::tokio_clock::TestParker;
use super::tokio_parker::TokioParker;
use super::tokio_runtime::{GroupRuntimes, Tokio};
use crate::extension::{self, BufferPool, LoopRef};
use crate::{Error, ErrorKind, Refusal, State, Udp};

pub(super) const NO_LOOP: &str = "this thread runs no loop; run the future with \
    ringloop::asynchronous::block_on or EventLoop::spawn";

const OTHER_THREAD: &str = "this socket belongs to the loop that opened it, and was used on another \
    thread; use it in a task of that loop, and reach that task through a channel";

const IN_LAYER: &str = "this call cannot be made inside a Layer callback; queue it with local::execute";

thread_local! {
    /// It has no destructor, so it works for a loop that is dropped from another thread-local.
    static LATEST: ManuallyDrop<RefCell<Weak<Runtime>>> = const { ManuallyDrop::new(RefCell::new(Weak::new())) };
}

pub(super) struct Runtime {
    pub owner: LoopRef,
    /// The wakers of the tasks that have been polled and have not ended.
    pub tasks: RefCell<Slab<Waker>>,
    /// Every task ends at its next poll.
    pub is_cancelling: Cell<bool>,
    pub streams: RefCell<Streams>,
    pub pool: BufferPool,
    pub udp_sockets: RefCell<Slab<Udp>>,
    tokio: OnceCell<Rc<Tokio>>,
    has_tokio_failed: Cell<bool>,
    group: Arc<GroupRuntimes>,
}

impl Runtime {
    #[inline]
    pub fn existing() -> Option<Rc<Self>> {
        let runtime = LATEST.try_with(|latest| latest.borrow().upgrade()).ok()??;
        runtime.owner.is_current().then_some(runtime)
    }

    /// # Errors
    /// If this thread runs no loop.
    #[inline]
    pub fn current() -> Result<Rc<Self>, Error> {
        Self::existing().or_else(Self::start).ok_or_else(|| Error::new(ErrorKind::WrongThread, NO_LOOP))
    }

    /// The runtime of the loop that is running the calling task or handler.
    #[inline]
    pub fn in_task() -> Rc<Self> {
        Self::current().expect("tasks run on their loop's thread")
    }

    #[cold]
    fn start() -> Option<Rc<Self>> {
        let owner = LoopRef::current()?;
        let runtime = Rc::new(Self {
            group: GroupRuntimes::join(&owner),
            owner,
            tasks: RefCell::default(),
            is_cancelling: Cell::new(false),
            streams: RefCell::default(),
            pool: BufferPool::for_current_loop(),
            udp_sockets: RefCell::default(),
            tokio: OnceCell::new(),
            has_tokio_failed: Cell::new(false),
        });
        LATEST.with(|latest| latest.replace(Rc::downgrade(&runtime)));
        let exiting = runtime.clone();
        extension::on_exit(move |drop_state| exiting.on_exit(drop_state));
        Some(runtime)
    }

    /// Runs one poll of a future, inside tokio and with a full budget.
    #[inline]
    pub fn poll_task<T>(&self, poll: impl FnOnce() -> T) -> T {
        match self.tokio() {
            Some(tokio) => tokio.poll_future(|| budget::run_with_budget(poll)),
            None => budget::run_with_budget(poll),
        }
    }

    /// A future within the running task has returned `value`. An `Err` resets the streams that it has dropped.
    pub fn classify_dropped_streams<T>(&self, value: &T) {
        end_poll(&self.streams, || PollEnd::of_value(value));
    }

    /// Starts tokio on first use. If that fails, for example with no free descriptor, the next use tries again.
    #[inline]
    pub fn tokio(&self) -> Option<&Rc<Tokio>> {
        self.tokio.get().or_else(|| match self.start_tokio() {
            Ok(tokio) => Some(self.tokio.get_or_init(|| tokio)),
            Err(error) => {
                if !self.has_tokio_failed.replace(true) {
                    log::error!(
                        "cannot start tokio on this loop, so futures that use it panic for now: {error}"
                    );
                }
                None
            }
        })
    }

    #[cold]
    fn start_tokio(&self) -> io::Result<Rc<Tokio>> {
        if let Some(handle) = self.group.supplied.lock().unwrap_or_else(PoisonError::into_inner).clone() {
            return Ok(Rc::new(Tokio::supplied(handle)));
        }
        let (label, mut tokio) = (|| "a tokio task", None);
        if self.owner.is_test_loop() {
            extension::set_parker(label, |_, observer| {
                TestParker::new(observer).inspect(|parker| tokio = Some(parker.tokio.clone()))
            })?;
        } else if Handle::try_current().is_err() {
            extension::set_parker(label, |descriptor, observer| {
                let descriptor = descriptor.expect("only a test loop has none");
                TokioParker::new(descriptor, observer).inspect(|parker| tokio = Some(parker.tokio.clone()))
            })?;
        }
        tokio.map_or_else(|| Tokio::on_thread().map(Rc::new), Ok)
    }

    pub fn cancel_tasks(&self) {
        self.is_cancelling.set(true);
        let wakers: Vec<_> = self.tasks.borrow().iter().map(|(_, waker)| waker.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
    }

    pub fn cancel_tokio_tasks(&self) {
        self.tokio.get().inspect(|tokio| tokio.cancel_tasks());
    }

    /// Drops the loop's futures and then its state, inside tokio, as a connection pool requires.
    fn on_exit(&self, drop_state: &mut dyn FnMut()) {
        let mut drop_all = || {
            self.cancel_tasks();
            while !self.tasks.borrow().is_empty() {
                // This waits only for a thread that is in the middle of a wake-up.
                drop(take_refused(&self.owner));
            }
            drop_state();
        };
        let Some(tokio) = self.tokio.get() else {
            drop_all();
            return self.group.on_loop_exit(&self.owner, None);
        };
        tokio.enter(drop_all);
        tokio.on_loop_exit(&self.owner, &self.group);
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        LATEST.with(|latest| {
            if std::ptr::eq(latest.borrow().as_ptr(), self) {
                latest.take();
            }
        });
    }
}

/// Why a socket of the loop behind `owner` cannot be used here.
#[cold]
pub(super) fn wrong_thread_error(owner: &LoopRef) -> io::Error {
    if owner.state() >= State::Shutdown {
        io::Error::new(io::ErrorKind::ConnectionAborted, Error::from(Refusal::ShutDown))
    } else {
        Error::new(ErrorKind::WrongThread, if owner.is_current() { IN_LAYER } else { OTHER_THREAD }).into()
    }
}
