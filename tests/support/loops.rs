//! Blocks a loop, runs a closure on it or watches it, from another thread.

use std::fs::File;
use std::mem;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Sender};

use ringloop::EventLoop;

use super::{receive_event, wait_until};

/// Blocks the loop in a task until the result is dropped. On return, that task no longer occupies a queue slot.
pub fn block_loop(event_loop: &EventLoop) -> Sender<()> {
    let ((entered, is_inside), (release, released)) = (mpsc::channel(), mpsc::channel());
    let task = move || {
        entered.send(()).unwrap();
        let _ = released.recv();
    };
    event_loop.execute(task).unwrap();
    receive_event(&is_inside);
    release
}

/// Runs `task` on the loop, after everything that is queued.
#[track_caller]
pub fn call_on_loop<T: Send + 'static>(
    event_loop: &EventLoop,
    task: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (sender, receiver) = mpsc::channel();
    event_loop.execute_when_room(move || sender.send(task()).unwrap()).unwrap();
    receive_event(&receiver)
}

#[track_caller]
pub fn assert_no_spin(event_loop: &EventLoop) {
    LoopThread::new(event_loop).assert_no_spin();
}

/// The kernel's view of a loop's thread. It stays readable when descriptors have run out.
pub struct LoopThread<'a> {
    event_loop: &'a EventLoop,
    stat: File,
}

impl<'a> LoopThread<'a> {
    pub fn new(event_loop: &'a EventLoop) -> Self {
        Self { event_loop, stat: call_on_loop(event_loop, || File::open("/proc/thread-self/stat").unwrap()) }
    }

    /// Wakes the loop a few times. Within a thousand turns of each, it must be seen asleep twice with
    /// no turn in between.
    #[track_caller]
    pub fn assert_no_spin(&self) {
        let turns = || self.event_loop.metrics().turns;
        for _ in 0..4 {
            call_on_loop(self.event_loop, || ());
            let (woken, mut asleep_after) = (turns(), None);
            wait_until("the loop sleeps", || {
                assert!(turns() < woken + 1000, "the loop spins");
                let before = mem::replace(&mut asleep_after, self.is_asleep().then(turns));
                before.is_some() && before == asleep_after
            });
        }
    }

    fn is_asleep(&self) -> bool {
        let mut start = [0; 64];
        self.stat.read_exact_at(&mut start, 0).unwrap();
        String::from_utf8_lossy(&start).contains(") S ")
    }
}
