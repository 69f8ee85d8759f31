//! Tasks and timers on tokio's current-thread runtime, fed by a channel of closures.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::Mutex;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::unconstrained;
use tokio::time::{Sleep, sleep};

use super::JoinOnDrop;
use super::{
    BATCH_SIZE, Executor, LOCAL_BURST_SIZE, PENDING_TIMERS, Runtime, TIMER_DELAY, long_delay, run_small_task,
    send_reply, timer_indices,
};

type Timer = Pin<Box<Option<Sleep>>>;

pub struct Tokio {
    // Dropped first, which ends the thread.
    tasks: UnboundedSender<Box<dyn FnOnce() + Send>>,
    timers: Arc<Mutex<Vec<Timer>>>,
    _thread: JoinOnDrop,
}

pub fn start() -> Result<Tokio> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (tasks, mut queue) = mpsc::unbounded_channel::<Box<dyn FnOnce() + Send>>();
    let thread = JoinOnDrop::spawn(move || {
        runtime.block_on(async {
            while let Some(task) = queue.recv().await {
                task();
            }
        });
    });
    Ok(Tokio { tasks, timers: Arc::default(), _thread: thread })
}

impl Tokio {
    fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Result<()> {
        // Without `unconstrained`, tokio's budget would make most polls of a timer do nothing.
        self.execute(|| drop(tokio::spawn(unconstrained(future))))
    }
}

impl Executor for Tokio {
    fn execute(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        self.tasks.send(Box::new(task)).map_err(|_| anyhow!("the runtime has stopped"))
    }

    fn measure_timer_lateness(&self, reply: Sender<Duration>) -> Result<()> {
        self.spawn(async move {
            let due = Instant::now() + TIMER_DELAY;
            sleep(TIMER_DELAY).await;
            send_reply(&reply, due.elapsed());
        })
    }
}

impl Runtime for Tokio {
    fn run_local_batch(&self, reply: Sender<()>) -> Result<()> {
        self.execute(|| spawn_burst(0, reply))
    }

    fn set_and_cancel_batch(&self, reply: Sender<()>) -> Result<()> {
        let timers = self.timers.clone();
        self.spawn(async move {
            let mut timers = timers.lock().await;
            timers.resize_with(PENDING_TIMERS as usize, || Box::pin(None));
            for (number, index) in timer_indices() {
                // In place, which saves an allocation.
                timers[index].set(Some(sleep(long_delay(number))));
                register(timers[index].as_mut().as_pin_mut().expect("the timer was set above")).await;
            }
            send_reply(&reply, ());
        })
    }
}

fn spawn_burst(first: u64, reply: Sender<()>) {
    if first == BATCH_SIZE {
        return send_reply(&reply, ());
    }
    for number in first..first + LOCAL_BURST_SIZE {
        tokio::spawn(async move { run_small_task(number) });
    }
    tokio::spawn(async move { spawn_burst(first + LOCAL_BURST_SIZE, reply) });
}

/// A `Sleep` enters the timer wheel when it is first polled, and leaves it when dropped.
async fn register(mut timer: Pin<&mut Sleep>) {
    let polled = poll_fn(|context| Poll::Ready(timer.as_mut().poll(context))).await;
    assert!(polled.is_pending(), "a timer of at least one minute fired at once");
}
