//! The type-erased interface through which a loop's queues hold jobs.

use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

/// The status of a task that has a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    /// Waiting or running. A repeating timer stays so until it is cancelled or panics.
    Pending,
    /// It returned.
    Done,
    /// It panicked.
    Failed,
    /// It was cancelled, by its handle or by shutdown.
    Cancelled,
}

pub(super) trait RunnableJob {
    /// Must be called on the loop's thread. `this` points to `self`.
    fn run_with_ref(&self, this: &JobRef);

    fn repeats(&self) -> bool;

    fn status(&self) -> Status;

    fn cancel(&self) -> bool;
}

/// A loop's reference to a job.
#[derive(Clone)]
pub(super) enum JobRef {
    /// Its handle stays on the loop's thread.
    Local(Rc<dyn RunnableJob>),
    Shared(Arc<dyn RunnableJob>),
}

impl JobRef {
    pub fn run(self) {
        self.run_with_ref(&self);
    }

    pub fn has_handle(&self) -> bool {
        match self {
            Self::Local(job) => Rc::strong_count(job) > 1,
            Self::Shared(job) => Arc::strong_count(job) > 1,
        }
    }
}

impl Deref for JobRef {
    type Target = dyn RunnableJob;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Local(job) => &**job,
            Self::Shared(job) => &**job,
        }
    }
}
