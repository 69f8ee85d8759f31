//! A plain thread that runs closures from a channel, and sleeps or spins while it is empty.

use std::num::NonZeroU64;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::thread::set_current_timer_slack;

use super::{Executor, JoinOnDrop, TIMER_DELAY, send_reply, spin_until};

type Task = Box<dyn FnOnce() + Send>;

pub struct BaselineThread {
    // Dropped first, which ends the thread.
    tasks: Sender<Task>,
    wait_until: fn(Instant),
    _thread: JoinOnDrop,
}

pub fn start_sleeping() -> Result<BaselineThread> {
    let run = |queue: Receiver<Task>| {
        // By default the kernel may add 50 µs to every sleep.
        set_current_timer_slack(NonZeroU64::new(1)).expect("cannot set the timer slack");
        queue.into_iter().for_each(|task| task());
    };
    Ok(start(run, |due| thread::sleep(due.saturating_duration_since(Instant::now()))))
}

pub fn start_spinning() -> Result<BaselineThread> {
    let run = |queue: Receiver<Task>| loop {
        match queue.try_recv() {
            Ok(task) => task(),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => return,
        }
    };
    Ok(start(run, spin_until))
}

fn start(run: fn(Receiver<Task>), wait_until: fn(Instant)) -> BaselineThread {
    let (tasks, queue) = mpsc::channel();
    BaselineThread { tasks, wait_until, _thread: JoinOnDrop::spawn(move || run(queue)) }
}

impl Executor for BaselineThread {
    fn execute(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        self.tasks.send(Box::new(task)).map_err(|_| anyhow!("the thread has stopped"))
    }

    fn measure_timer_lateness(&self, reply: Sender<Duration>) -> Result<()> {
        let wait_until = self.wait_until;
        self.execute(move || {
            let due = Instant::now() + TIMER_DELAY;
            wait_until(due);
            send_reply(&reply, due.elapsed());
        })
    }
}
