//! Loom models of the real task queues. Only the selector is mocked.
//!
//! A lost wake-up blocks a thread forever, which loom reports as a deadlock.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Wake, Waker};

use loom::sync::atomic::{AtomicBool, Ordering};
use loom::sync::{Condvar, Mutex};
use loom::thread::{self, JoinHandle};

use super::{Pools, QueueKind, Refusal, Remote, Scheduler, State};
use crate::clock::{Clock, Time};
use crate::threads::Threads;

/// A mock of the eventfd.
#[derive(Default)]
struct EventFd {
    unread_wakes: Mutex<usize>,
    woken: Condvar,
}

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        *self.unread_wakes.lock().unwrap() += 1;
        self.woken.notify_one();
    }
}

/// The names of the tasks that have run. Only the loop's thread locks it, so loom need not see it.
#[derive(Clone, Default)]
struct TaskTrace(Arc<std::sync::Mutex<String>>);

impl TaskTrace {
    fn make_task(&self, name: char) -> impl FnOnce() + Send + use<> {
        let trace = self.clone();
        move || trace.0.lock().unwrap().push(name)
    }

    fn get(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

struct ModelLoop {
    scheduler: Rc<Scheduler>,
    eventfd: Arc<EventFd>,
    trace: TaskTrace,
}

impl ModelLoop {
    fn run_model(capacity: Option<usize>, test: fn(&Self)) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound.get_or_insert(3);
        model.check(move || {
            let remote = Remote::new(Clock::monotonic(), Arc::default(), capacity);
            remote.advance(State::Started).unwrap();
            let scheduler = Scheduler::new(remote, Pools::new(&Threads::new("loom"), 0, 0));
            scheduler.collect();
            test(&Self { scheduler, eventfd: Arc::default(), trace: TaskTrace::default() });
        });
    }

    fn spawn_thread<T: 'static>(
        &self,
        body: impl FnOnce(&Remote, &TaskTrace) -> T + 'static,
    ) -> JoinHandle<T> {
        let remote = self.scheduler.remote.clone();
        let trace = self.trace.clone();
        thread::spawn(move || body(&remote, &trace))
    }

    fn sleep_if_idle(&self) {
        let inbox = &self.scheduler.remote.inbox;
        if !self.scheduler.has_work() && inbox.park(Time::NEVER, &Waker::from(self.eventfd.clone())) {
            let mut wakes = self.eventfd.unread_wakes.lock().unwrap();
            while *wakes == 0 {
                wakes = self.eventfd.woken.wait(wakes).unwrap();
            }
            assert_eq!(std::mem::take(&mut *wakes), 1, "one sleep costs one system call");
            drop(wakes);
            inbox.unpark();
        }
    }

    fn run_queued(&self) {
        QueueKind::BOTH.into_iter().for_each(|queue| _ = self.scheduler.run_tasks(queue, usize::MAX));
    }

    fn turn_until(&self, is_done: impl Fn() -> bool) {
        while !is_done() {
            self.sleep_if_idle();
            self.run_queued();
        }
    }

    fn run_tasks(&self, count: usize) -> String {
        self.turn_until(|| self.trace.get().len() >= count);
        self.trace.get()
    }

    fn shut_down(&self) {
        self.scheduler.remote.advance(State::Shutdown).unwrap();
        self.run_queued();
    }
}

fn execute(remote: &Remote, task: impl FnOnce() + Send + 'static) -> Result<(), Refusal> {
    remote.push(QueueKind::Task, Time::ZERO, task).map_err(|rejected| rejected.reason())
}

#[test]
fn no_wake_up_is_lost() {
    ModelLoop::run_model(None, |event_loop| {
        for queue in QueueKind::BOTH {
            event_loop.spawn_thread(move |remote, trace| {
                remote.push(queue, Time::ZERO, trace.make_task('a')).unwrap()
            });
        }
        assert_eq!(event_loop.run_tasks(2), "aa");
    });
}

#[test]
fn running_only_the_tail_queue_collects_a_remote_tail_task() {
    ModelLoop::run_model(None, |event_loop| {
        event_loop.spawn_thread(|remote, _| execute(remote, || {}).unwrap());
        let poster = event_loop
            .spawn_thread(|remote, trace| remote.push(QueueKind::Tail, Time::ZERO, trace.make_task('t')));
        event_loop.scheduler.run_tasks(QueueKind::Task, usize::MAX);
        poster.join().unwrap().unwrap();
        event_loop.scheduler.run_tasks(QueueKind::Tail, usize::MAX);
        assert_eq!(event_loop.trace.get(), "t");
    });
}

#[test]
fn lazy_task_does_not_suppress_the_next_wake_up() {
    ModelLoop::run_model(None, |event_loop| {
        event_loop.spawn_thread(|remote, trace| {
            remote.push(QueueKind::Task, Time::NEVER, trace.make_task('a')).unwrap();
            execute(remote, trace.make_task('b')).unwrap();
        });
        assert_eq!(event_loop.run_tasks(2), "ab");
    });
}

#[test]
fn shutdown_request_wakes_a_parked_loop() {
    ModelLoop::run_model(None, |event_loop| {
        event_loop.spawn_thread(|remote, trace| {
            execute(remote, trace.make_task('a')).unwrap();
            remote.advance(State::ShuttingDown).unwrap();
        });
        event_loop.turn_until(|| event_loop.scheduler.remote.state() == State::ShuttingDown);
        event_loop.shut_down();
        assert_eq!(event_loop.trace.get(), "a");
    });
}

#[test]
fn tasks_run_in_submission_order_across_threads() {
    ModelLoop::run_model(None, |event_loop| {
        let [remote_returned, local_returned] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        let remote_flag = remote_returned.clone();
        let local_flag = local_returned.clone();
        let remote = event_loop.spawn_thread(move |remote, trace| {
            let is_second = local_flag.load(Ordering::Acquire);
            execute(remote, trace.make_task('r')).unwrap();
            remote_flag.store(true, Ordering::Release);
            is_second
        });
        event_loop.spawn_thread(|remote, trace| execute(remote, trace.make_task('x')).unwrap());
        let local_is_second = remote_returned.load(Ordering::Acquire);
        event_loop.scheduler.push(QueueKind::Task, event_loop.trace.make_task('l')).unwrap();
        local_returned.store(true, Ordering::Release);

        let order = event_loop.run_tasks(3).replace('x', "");
        assert!(!local_is_second || order == "rl", "{order}");
        assert!(!remote.join().unwrap() || order == "lr", "{order}");
    });
}

#[test]
fn task_that_races_with_shutdown_runs_once_or_is_rejected() {
    for capacity in [None, Some(2)] {
        ModelLoop::run_model(capacity, |event_loop| {
            let submitters = QueueKind::BOTH.map(|queue| {
                event_loop.spawn_thread(move |remote, trace| {
                    let Err(rejected) = remote.push(queue, Time::ZERO, trace.make_task('a')) else { return };
                    assert_eq!(rejected.reason(), Refusal::ShutDown);
                    rejected.into_inner()();
                })
            });
            event_loop.shut_down();
            submitters.into_iter().for_each(|submitter| submitter.join().unwrap());
            assert_eq!(event_loop.trace.get(), "aa");
        });
    }
}

#[test]
fn queue_capacity_is_exact() {
    ModelLoop::run_model(Some(2), |event_loop| {
        let submitters =
            [(); 2].map(|()| event_loop.spawn_thread(|remote, trace| execute(remote, trace.make_task('a'))));
        let local = event_loop.scheduler.push(QueueKind::Task, event_loop.trace.make_task('a'));
        let refusals = submitters.into_iter().filter_map(|submitter| submitter.join().unwrap().err());
        let refusals: Vec<_> = refusals.chain(local.err().map(|rejected| rejected.reason())).collect();
        assert_eq!(refusals, [Refusal::Full]);
        event_loop.run_queued();
        assert_eq!(event_loop.trace.get(), "aa");
    });
}

#[test]
fn every_blocked_submitter_acquires_a_slot() {
    ModelLoop::run_model(Some(1), |event_loop| {
        event_loop.scheduler.push(QueueKind::Task, event_loop.trace.make_task('a')).unwrap();
        for _ in 0..2 {
            event_loop.spawn_thread(|remote, trace| remote.push_blocking(trace.make_task('b')).unwrap());
        }
        assert_eq!(event_loop.run_tasks(3), "abb");
    });
}

#[test]
fn lazy_task_in_the_last_slot_does_not_deadlock_a_blocked_submitter() {
    ModelLoop::run_model(Some(1), |event_loop| {
        event_loop.spawn_thread(|remote, _| _ = remote.push(QueueKind::Task, Time::NEVER, || {}));
        event_loop.spawn_thread(|remote, trace| remote.push_blocking(trace.make_task('a')).unwrap());
        assert_eq!(event_loop.run_tasks(1), "a");
    });
}

#[test]
fn shutdown_unblocks_a_blocked_submitter() {
    ModelLoop::run_model(Some(1), |event_loop| {
        event_loop.scheduler.push(QueueKind::Task, || {}).unwrap();
        let waiter = event_loop.spawn_thread(|remote, _| remote.push_blocking(|| {}).unwrap_err().reason());
        event_loop.scheduler.remote.advance(State::Shutdown).unwrap();
        assert_eq!(waiter.join().unwrap(), Refusal::ShutDown);
    });
}
