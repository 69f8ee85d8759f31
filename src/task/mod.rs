//! A loop without its sockets: the task, scheduled and tail queues, its state and its lifecycle.
//!
//! [`Scheduler`] is the part that stays on the loop's thread, and [`Remote`] is the thread-safe part.

mod blocking;
mod bound;
mod buffer;
mod drain;
mod fork;
mod handle;
mod inbox;
mod inline_timer;
mod job;
mod lifecycle;
#[cfg(all(test, ringloop_loom))]
mod loom_queues;
mod meter;
mod owner;
mod post;
mod rejected;
mod remote;
mod reply;
mod runnable;
mod scheduler;
mod slots;
mod state;
mod state_wakers;
mod submit;
#[cfg(all(test, not(ringloop_loom)))]
mod tests;
mod timer_action;
mod timers;

pub(crate) use blocking::{Pools, is_pool_worker_of};
pub(crate) use drain::{AbortedCounts, ActivityLevel, GroupShutdown};
pub use handle::wait_for;
pub use handle::{LocalTaskHandle, TaskHandle};
pub(crate) use inbox::QueueKind;
pub use inbox::State;
pub use job::JoinError;
pub(crate) use job::{JobBody, OneShot, RepeatMode, Repeating};
pub(crate) use lifecycle::ShutdownRequest;
pub(crate) use meter::MeasuredTime;
pub(crate) use post::{BorrowState, check_may_block, is_in_layer, run_on_each};
pub use rejected::{Refusal, Rejected};
pub(crate) use remote::{PendingWork, Remote};
pub use reply::Reply;
pub(crate) use reply::ReplyError;
pub use runnable::Status;
pub(crate) use scheduler::Scheduler;
pub(crate) use state_wakers::StateWakers;
pub use submit::When;
pub(crate) use submit::{JobTrigger, submit};
pub(crate) use timers::TimerId;
pub(crate) use timers::TimerKind;
