//! Tasks and timers on a ringloop `EventLoop`.

use std::cell::RefCell;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ringloop::{Backend, EventLoop, LocalTaskHandle, Wait, local};

use super::{
    BATCH_SIZE, Executor, LOCAL_BURST_SIZE, PENDING_TIMERS, Runtime, TIMER_DELAY, call_and_wait, long_delay,
    run_small_task, send_reply, timer_indices,
};

const ACCEPTED: &str = "a running loop with unbounded queues accepts work";

pub struct Ringloop(EventLoop);

pub fn start((backend, wait): (Backend, Wait)) -> Result<Ringloop> {
    let ringloop = Ringloop(EventLoop::builder().backend(backend).wait(wait).build()?);
    // The thread starts with the first task, and must do so now to inherit this thread's CPU.
    call_and_wait(|reply| ringloop.execute(move || send_reply(&reply, ())))?;
    Ok(ringloop)
}

impl Executor for Ringloop {
    fn execute(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        self.0.execute(task).map_err(|error| anyhow!("{error}"))
    }

    fn measure_timer_lateness(&self, reply: Sender<Duration>) -> Result<()> {
        self.execute(|| {
            let due = Instant::now() + TIMER_DELAY;
            local::schedule(TIMER_DELAY, move || send_reply(&reply, due.elapsed())).expect(ACCEPTED);
        })
    }
}

impl Runtime for Ringloop {
    fn run_local_batch(&self, reply: Sender<()>) -> Result<()> {
        self.execute(|| queue_burst(0, reply))
    }

    fn set_and_cancel_batch(&self, reply: Sender<()>) -> Result<()> {
        self.execute(move || {
            let timers = local::state::<RefCell<Vec<Option<LocalTaskHandle>>>>();
            let mut timers = timers.borrow_mut();
            timers.resize_with(PENDING_TIMERS as usize, || None);
            for (number, index) in timer_indices() {
                assert!(
                    timers[index].take().is_none_or(|timer| timer.cancel()),
                    "the timer fired before it was cancelled"
                );
                timers[index] = Some(
                    local::schedule(long_delay(number), move || run_small_task(number)).expect(ACCEPTED),
                );
            }
            send_reply(&reply, ());
        })
    }
}

fn queue_burst(first: u64, reply: Sender<()>) {
    if first == BATCH_SIZE {
        return send_reply(&reply, ());
    }
    for number in first..first + LOCAL_BURST_SIZE {
        local::execute(move || run_small_task(number)).expect(ACCEPTED);
    }
    local::execute(move || queue_burst(first + LOCAL_BURST_SIZE, reply)).expect(ACCEPTED);
}
