//! Runs random programs on a real loop and on a reference model of the task, tail and timer queues, and
//! compares their events.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{panic, thread};

use crate::support::{loop_builder, on_both_backends};
use fastrand::Rng;
use ringloop::{Backend, EventLoop, Status, TaskHandle};

const PROGRAM_COUNT: u64 = 250;
const TURN_COUNT: usize = 12;
const TASK_COUNT: usize = 6;
/// Only a task's first runs have steps, so that every program ends.
const RUNS_WITH_STEPS: usize = 3;
const BATCH_SIZE: usize = 64;

type TaskId = usize;

/// Deadlines are nanoseconds after an epoch in the past, so every deadline except this one is due.
const FUTURE_DEADLINE: u64 = 3_600_000_000_000;

#[derive(Clone, Copy, Debug)]
enum Step {
    Execute,
    ExecuteFromOutside,
    Tail,
    Submit,
    Timer { deadline: u64, period: Option<u64> },
    Cancel,
    Status,
    Panic,
}

#[derive(Debug, PartialEq)]
enum Event {
    Ran(TaskId),
    Accepted(bool),
    Cancelled(Option<bool>),
    Status(Option<Status>),
    TurnEnded { pending: usize },
}

struct Program {
    ratio: u32,
    capacity: usize,
    /// Indexed by task, then by run number.
    steps: [[Vec<(Step, TaskId)>; RUNS_WITH_STEPS]; TASK_COUNT],
}

impl Program {
    fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let steps = [[(); RUNS_WITH_STEPS]; TASK_COUNT].map(|runs| runs.map(|()| generate_steps(&mut rng)));
        let capacity = rng.choice([1, 3, 64, 70, usize::MAX, usize::MAX]).unwrap();
        Self { ratio: rng.choice([1, 50, 100]).unwrap(), capacity, steps }
    }

    fn steps(&self, task: TaskId, run: usize) -> impl Iterator<Item = (Step, TaskId)> {
        self.steps[task].get(run).into_iter().flatten().copied()
    }
}

fn generate_steps(rng: &mut Rng) -> Vec<(Step, TaskId)> {
    let mut steps = Vec::new();
    for _ in 0..rng.usize(1..6) {
        let deadline = rng.choice([0, 1, 2, 5, FUTURE_DEADLINE]).unwrap();
        let burst = rng.choice([1, 1, 2, 63, 65]).unwrap();
        let (step, count) = match rng.u8(0..16) {
            0..3 => (Step::Execute, burst),
            3 => (Step::ExecuteFromOutside, 1),
            4..6 => (Step::Tail, burst),
            6 => (Step::Submit, burst),
            7..9 => (Step::Timer { deadline, period: None }, burst),
            9 => (Step::Timer { deadline, period: Some(rng.u64(1..3)) }, 1),
            10..13 => (Step::Cancel, 1),
            13..15 => (Step::Status, 1),
            _ => (Step::Panic, 1),
        };
        steps.extend([(step, rng.usize(0..TASK_COUNT))].repeat(count));
    }
    steps
}

struct Job {
    task: TaskId,
    status: Status,
    is_running: bool,
    deadline: u64,
    period: Option<u64>,
}

/// A job's ID is its index in `jobs`, which also breaks ties between equal deadlines.
#[derive(Default)]
struct Model {
    jobs: Vec<Job>,
    tasks: VecDeque<usize>,
    tail: VecDeque<usize>,
    timers: Vec<usize>,
    requeued_timer: Option<usize>,
    latest_handles: [Option<usize>; TASK_COUNT],
    runs: [usize; TASK_COUNT],
    events: Vec<Event>,
}

impl Model {
    fn run_program(program: &Program) -> Vec<Event> {
        let mut model = Self::default();
        model.apply_step(program, Step::Execute, 0);
        (0..TURN_COUNT).for_each(|_| model.run_turn(program));
        model.events
    }

    fn run_turn(&mut self, program: &Program) {
        let batch = if program.ratio == 100 { usize::MAX } else { BATCH_SIZE };
        loop {
            let all_moved = self.move_due_timers(program);
            self.run_queue(program, batch, |model| model.tasks.pop_front());
            if all_moved || program.ratio < 100 {
                break;
            }
        }
        self.run_queue(program, usize::MAX, |model| model.tail.pop_front());
        self.events.push(Event::TurnEnded { pending: self.tasks.len() + self.tail.len() });
    }

    fn move_due_timers(&mut self, program: &Program) -> bool {
        self.timers.retain(|&id| self.jobs[id].status == Status::Pending);
        self.timers.sort_by_key(|&id| (Some(id) != self.requeued_timer, self.jobs[id].deadline, id));
        while let Some(&id) = self.timers.first().filter(|&&id| self.jobs[id].deadline < FUTURE_DEADLINE) {
            if self.tasks.len() == program.capacity {
                self.requeued_timer = self.jobs[id].period.is_none().then_some(id);
                return false;
            }
            self.tasks.push_back(self.timers.remove(0));
        }
        true
    }

    fn run_queue(&mut self, program: &Program, limit: usize, next: fn(&mut Self) -> Option<usize>) {
        for _ in 0..limit {
            let Some(id) = next(self) else { break };
            if self.jobs[id].status == Status::Pending {
                self.run_job(program, id);
            }
        }
    }

    fn run_job(&mut self, program: &Program, id: usize) {
        let task = self.jobs[id].task;
        self.events.push(Event::Ran(task));
        self.runs[task] += 1;
        self.jobs[id].is_running = true;
        let returned = program
            .steps(task, self.runs[task] - 1)
            .all(|(step, target)| self.apply_step(program, step, target));
        let job = &mut self.jobs[id];
        job.is_running = false;
        match job.period {
            _ if job.status == Status::Cancelled => {}
            _ if !returned => job.status = Status::Failed,
            None => job.status = Status::Done,
            Some(period) => {
                job.deadline += period;
                self.timers.push(id);
            }
        }
    }

    /// Returns false for a panic.
    fn apply_step(&mut self, program: &Program, step: Step, task: TaskId) -> bool {
        let latest_job = self.latest_handles[task].map(|id| &mut self.jobs[id]);
        let event = match step {
            Step::Panic => return false,
            Step::Status => Event::Status(latest_job.map(|job| job.status)),
            Step::Cancel => Event::Cancelled(latest_job.map(|job| {
                let is_cancelled = job.status == Status::Pending && (!job.is_running || job.period.is_some());
                job.status = if is_cancelled { Status::Cancelled } else { job.status };
                is_cancelled
            })),
            _ => Event::Accepted(self.add_job(program, step, task)),
        };
        self.events.push(event);
        true
    }

    fn add_job(&mut self, program: &Program, step: Step, task: TaskId) -> bool {
        let id = self.jobs.len();
        let mut job = Job { task, status: Status::Pending, is_running: false, deadline: 0, period: None };
        let queue = if matches!(step, Step::Tail) { &mut self.tail } else { &mut self.tasks };
        match step {
            Step::Timer { deadline, period } => {
                job.deadline = deadline;
                job.period = period;
                self.timers.push(id);
            }
            _ if queue.len() == program.capacity => return false,
            _ => queue.push_back(id),
        }
        if matches!(step, Step::Submit | Step::Timer { .. }) {
            self.latest_handles[task] = Some(id);
        }
        self.jobs.push(job);
        true
    }
}

struct LoopRunner {
    program: Program,
    event_loop: EventLoop,
    epoch: Instant,
    latest_handles: Mutex<[Option<TaskHandle>; TASK_COUNT]>,
    runs: Mutex<[usize; TASK_COUNT]>,
    events: Mutex<Vec<Event>>,
}

impl LoopRunner {
    fn run_program(program: Program, backend: Backend) -> Vec<Event> {
        let mut builder = loop_builder(backend).io_ratio(program.ratio).stall_threshold(Duration::ZERO);
        if program.capacity < usize::MAX {
            builder = builder.queue_capacity(program.capacity);
        }
        let mut local = builder.build_local().unwrap();
        let event_loop = local.handle().clone();
        let epoch = Instant::now();
        let (latest_handles, runs, events) = Default::default();
        let runner = Arc::new(Self { program, event_loop, epoch, latest_handles, runs, events });
        thread::sleep(Duration::from_micros(100));
        runner.apply_step(Step::Execute, 0);
        for _ in 0..TURN_COUNT {
            local.turn(Duration::ZERO).unwrap();
            runner.record_event(Event::TurnEnded { pending: runner.event_loop.pending_tasks() });
        }
        std::mem::take(&mut *runner.events.lock().unwrap())
    }

    fn record_event(&self, event: Event) {
        self.events.lock().unwrap().push(event);
    }

    fn run_task(self: &Arc<Self>, task: TaskId) {
        self.record_event(Event::Ran(task));
        let run = self.runs.lock().unwrap()[task];
        self.runs.lock().unwrap()[task] += 1;
        self.program.steps(task, run).for_each(|(step, target)| self.apply_step(step, target));
    }

    fn apply_step(self: &Arc<Self>, step: Step, task: TaskId) {
        let event_loop = &self.event_loop;
        let runner = self.clone();
        let body = move || runner.run_task(task);
        let store_handle = |handle| self.latest_handles.lock().unwrap()[task] = Some(handle);
        self.record_event(match step {
            Step::Execute => Event::Accepted(event_loop.execute(body).is_ok()),
            Step::ExecuteFromOutside => Event::Accepted(thread::scope(|scope| {
                scope.spawn(|| event_loop.execute(body).is_ok()).join().unwrap()
            })),
            Step::Tail => Event::Accepted(event_loop.execute_tail(body).is_ok()),
            Step::Submit => Event::Accepted(event_loop.submit(body).map(store_handle).is_ok()),
            Step::Timer { deadline, period } => {
                let first = self.epoch + Duration::from_nanos(deadline);
                let timer = match period.map(Duration::from_nanos) {
                    Some(period) => event_loop.schedule_at_fixed_rate(first, period, body),
                    None => event_loop.schedule(first, body),
                };
                Event::Accepted(timer.map(store_handle).is_ok())
            }
            Step::Cancel => {
                Event::Cancelled(self.latest_handles.lock().unwrap()[task].as_ref().map(TaskHandle::cancel))
            }
            Step::Status => {
                Event::Status(self.latest_handles.lock().unwrap()[task].as_ref().map(TaskHandle::status))
            }
            Step::Panic => panic::resume_unwind(Box::new("the program's panic")),
        });
    }
}

/// At `io_ratio` 100 a turn lasts until every due timer has been moved to the task queue. With a bounded
/// queue, overdue repeating timers extend the turn until they are no longer overdue.
fn may_spin(program: &Program) -> bool {
    program.ratio == 100 && program.capacity < usize::MAX
}

on_both_backends!(
    fn random_programs_match_the_model(backend: Backend) {
        let mut events = 0;
        for seed in 0..PROGRAM_COUNT {
            let mut program = Program::random(seed);
            if may_spin(&program) {
                let is_repeating = |step| matches!(step, Step::Timer { period: Some(_), .. });
                program
                    .steps
                    .iter_mut()
                    .flatten()
                    .for_each(|steps| steps.retain(|&(step, _)| !is_repeating(step)));
            }
            let expected = Model::run_program(&program);
            let actual = LoopRunner::run_program(program, backend);
            if let Some(index) = (0..=expected.len()).find(|&index| actual.get(index) != expected.get(index))
            {
                panic!(
                    "seed {seed}, event {index}: got {:?}, expected {:?}",
                    actual.get(index),
                    expected.get(index)
                );
            }
            events += expected.len();
        }
        assert!(events > 100_000, "expected more than 100000 events, got {events}");
    }
);
