//! Plays a scenario on a fresh loop, through the public interface alone.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{panic, thread};

use super::script::{Action, Due, MAIN, Millis, Repeats, Script, Step};
use ringloop::{Backend, Error, ErrorKind, EventLoop, Interest, State, TaskHandle, Wait, When, local};

/// A `wait`, `join` or `feed` that lasts this long fails the scenario.
const TEST_TIMEOUT: Duration = Duration::from_secs(5);

/// How often a scenario with a `margin` line is tried.
const ATTEMPTS: usize = 5;

/// Plays the scenario in `text`. The error says how it differed from its `expect` lines.
pub fn check(text: &str, backend: Backend) -> Result<(), String> {
    let script = Arc::new(text.parse::<Script>()?);
    let attempts = if script.has_margin { ATTEMPTS } else { 1 };
    let mut trace = Vec::new();
    for _ in 0..attempts {
        trace = Play::new(script.clone(), backend).map_err(|error| error.to_string())?.trace()?;
        if trace == script.expected {
            return Ok(());
        }
    }
    let (expected, trace) = (script.expected.join(" "), trace.join(" "));
    Err(format!("wrong trace after {attempts} attempt(s)\n  expected: {expected}\n  got:      {trace}"))
}

/// Why a step had no effect.
enum Failure {
    Rejected,
    Invalid,
    /// The scenario fails, whatever its trace.
    Fatal(String),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        match error.kind() {
            ErrorKind::Full | ErrorKind::ShutDown => Self::Rejected,
            ErrorKind::InvalidInput | ErrorKind::WrongThread => Self::Invalid,
            _ => Self::Fatal(error.to_string()),
        }
    }
}

/// A negative time cannot even be passed to the loop.
fn duration(time: Millis) -> Result<Duration, Failure> {
    u64::try_from(time).map(Duration::from_millis).map_err(|_| Failure::Invalid)
}

fn at_least_zero(time: Millis) -> Duration {
    duration(time).unwrap_or_default()
}

#[derive(Default)]
struct Record {
    runs: u64,
    signals: u64,
    latest: Option<TaskHandle>,
    hooks: Vec<TaskHandle>,
}

struct Play {
    script: Arc<Script>,
    event_loop: EventLoop,
    events: Mutex<Vec<String>>,
    fault: OnceLock<String>,
    records: Mutex<HashMap<String, Record>>,
    signalled: Condvar,
    stopwatch: Mutex<Instant>,
    epoch: OnceLock<Instant>,
}

impl Play {
    fn new(script: Arc<Script>, backend: Backend) -> Result<Arc<Self>, Error> {
        // Named, so that the environment cannot choose a loop that never sleeps.
        let mut builder = EventLoop::builder().backend(backend).wait(Wait::Adaptive);
        if let Some(capacity) = script.capacity {
            builder = builder.queue_capacity(capacity);
        }
        if let Some(ratio) = script.ratio {
            builder = builder.io_ratio(ratio);
        }
        Ok(Arc::new(Self {
            script,
            event_loop: builder.build()?,
            events: Mutex::default(),
            fault: OnceLock::new(),
            records: Mutex::default(),
            signalled: Condvar::new(),
            stopwatch: Mutex::new(Instant::now()),
            epoch: OnceLock::new(),
        }))
    }

    /// Plays to the end, and returns the events with equal neighbours folded.
    fn trace(self: Arc<Self>) -> Result<Vec<String>, String> {
        self.run_body(MAIN, 1).map_err(|_| "`main` panicked")?;
        [Step::Shutdown { quiet: 0, timeout: 0 }, Step::Join].iter().for_each(|step| self.step(step, 1));
        let fold = |equal: &[String]| match equal {
            [event] => event.clone(),
            _ => format!("{}*{}", equal[0], equal.len()),
        };
        let trace: Vec<_> = self.events.lock().unwrap().chunk_by(PartialEq::eq).map(fold).collect();
        match self.fault.get() {
            Some(fault) => Err(format!("{fault}\n  got: {}", trace.join(" "))),
            None => Ok(trace),
        }
    }

    fn log(&self, event: impl Into<String>) {
        self.events.lock().unwrap().push(event.into());
    }

    fn record<T>(&self, name: &str, change: impl FnOnce(&mut Record) -> T) -> T {
        change(self.records.lock().unwrap().entry(name.into()).or_default())
    }

    fn run_body(self: &Arc<Self>, name: &str, run: u64) -> thread::Result<()> {
        let steps = self.script.bodies.get(name).into_iter().flatten();
        panic::catch_unwind(panic::AssertUnwindSafe(|| steps.for_each(|step| self.step(step, run))))
    }

    fn task(self: &Arc<Self>, name: &str) -> impl Fn() + Send + use<> {
        let (play, name) = (self.clone(), name.to_owned());
        move || {
            play.log(&name);
            let run = play.record(&name, |record| {
                record.runs += 1;
                record.runs
            });
            let outcome = play.run_body(&name, run);
            play.signal(&name);
            outcome.unwrap_or_else(|payload| panic::resume_unwind(payload));
        }
    }

    fn step(self: &Arc<Self>, step: &Step, run: u64) {
        let subject = match step {
            Step::Task(name, _) => name,
            Step::Join => "join",
            Step::Feed(_) => "feed",
            _ => "shutdown",
        };
        match self.perform(step, run) {
            Ok(()) => {}
            Err(Failure::Rejected) => self.log(format!("rejected:{subject}")),
            Err(Failure::Invalid) => self.log(format!("invalid:{subject}")),
            Err(Failure::Fatal(fault)) => _ = self.fault.set(fault),
        }
    }

    fn perform(self: &Arc<Self>, step: &Step, run: u64) -> Result<(), Failure> {
        let event_loop = &self.event_loop;
        match step {
            Step::Task(name, action) => self.act(name, *action)?,
            Step::Shutdown { quiet, timeout } => {
                event_loop.shutdown_gracefully(duration(*quiet)?, duration(*timeout)?)?
            }
            Step::Halt => event_loop.shutdown_now(),
            Step::Join if event_loop.await_termination(TEST_TIMEOUT)? => {}
            Step::Join => return Err(Failure::Fatal("`join` timed out".into())),
            Step::Feed(period) => self.feed(Duration::from_millis(*period))?,
            // Unlike `panic!`, this prints nothing.
            Step::Panic => panic::resume_unwind(Box::new("the scenario's panic")),
            Step::Block(time) => thread::sleep(Duration::from_millis(*time)),
            Step::Signal(name) => self.signal(name),
            Step::Wait(name) => self.wait(name)?,
            Step::Log(word) => self.log(word),
            Step::State => self.log(format!("state={}", state_name(event_loop.state()))),
            Step::Where => self.log(if event_loop.in_event_loop() { "where=loop" } else { "where=outside" }),
            Step::Mark => *self.stopwatch.lock().unwrap() = Instant::now(),
            Step::Elapsed(time) => {
                let has_passed = self.stopwatch.lock().unwrap().elapsed() >= Duration::from_millis(*time);
                self.log(format!("elapsed{}{time}", if has_passed { ">=" } else { "<" }));
            }
            Step::Times(count, step) => (0..*count).for_each(|_| self.step(step, run)),
            Step::On(only, step) if run == *only => self.step(step, run),
            Step::Below(limit, step) if run < *limit => self.step(step, run),
            Step::On(..) | Step::Below(..) => {}
        }
        Ok(())
    }

    fn act(self: &Arc<Self>, name: &str, action: Action) -> Result<(), Failure> {
        let (event_loop, task) = (&self.event_loop, self.task(name));
        let keep = |handle| self.record(name, |record| record.latest = Some(handle));
        match action {
            Action::Exec => event_loop.execute(task)?,
            Action::Lazy => event_loop.execute_lazy(task)?,
            Action::Tail => event_loop.execute_tail(task)?,
            Action::Submit => keep(event_loop.submit(task)?),
            Action::Schedule(due, repeats) => keep(self.schedule(due, repeats, task)?),
            Action::Cancel => self.log(format!("cancel:{name}={}", self.ask(name, TaskHandle::cancel)?)),
            Action::Status => {
                let status = format!("{:?}", self.ask(name, TaskHandle::status)?).to_lowercase();
                self.log(format!("status:{name}={status}"));
            }
            // Netty reports a watch on a loop that has shut down as an illegal state.
            Action::Io if event_loop.in_event_loop() => watch_pipe(task).map_err(as_invalid)?,
            Action::Io => {
                let watching = event_loop.submit(|| watch_pipe(task)).map_err(as_invalid)?;
                watching.join().map_err(|error| Failure::Fatal(error.to_string()))?.map_err(as_invalid)?;
            }
            Action::Hook => {
                let hook = event_loop.on_shutdown(task)?;
                self.record(name, |record| record.hooks.push(hook));
            }
            Action::Unhook => self.unhook(name)?,
        }
        Ok(())
    }

    fn ask<T>(&self, name: &str, question: impl FnOnce(&TaskHandle) -> T) -> Result<T, Failure> {
        let answer = self.record(name, |record| record.latest.as_ref().map(question));
        answer.ok_or_else(|| Failure::Fatal(format!("`{name}` has no handle")))
    }

    fn schedule(
        &self,
        due: Due,
        repeats: Repeats,
        task: impl Fn() + Send + 'static,
    ) -> Result<TaskHandle, Failure> {
        let when = match (due, repeats) {
            (Due::After(delay), Repeats::Never) => When::After(at_least_zero(delay)),
            (Due::After(delay), _) => When::After(duration(delay)?),
            (Due::At(offset), _) => {
                let epoch = *self.epoch.get_or_init(Instant::now);
                When::At(epoch + at_least_zero(offset) - at_least_zero(-offset))
            }
        };
        let event_loop = &self.event_loop;
        Ok(match repeats {
            Repeats::Never => event_loop.schedule(when, task),
            Repeats::AtRate(period) => event_loop.schedule_at_fixed_rate(when, at_least_zero(period), task),
            Repeats::WithDelay(delay) => {
                event_loop.schedule_with_fixed_delay(when, at_least_zero(delay), task)
            }
        }?)
    }

    /// A cancel acts at once from any thread. The step is Netty's removal, which from outside is a task.
    fn unhook(self: &Arc<Self>, name: &str) -> Result<(), Failure> {
        let (play, name, added) =
            (self.clone(), name.to_owned(), self.record(name, |record| record.hooks.len()));
        let remove = move || {
            play.record(&name, |record| record.hooks[..added].iter().for_each(|hook| _ = hook.cancel()))
        };
        if self.event_loop.in_event_loop() {
            remove();
            return Ok(());
        }
        Ok(self.event_loop.execute(remove)?)
    }

    fn feed(&self, period: Duration) -> Result<(), Failure> {
        let began = Instant::now();
        while began.elapsed() < TEST_TIMEOUT {
            self.event_loop.execute(|| {})?;
            thread::sleep(period);
        }
        Err(Failure::Fatal("`feed` timed out".into()))
    }

    fn signal(&self, name: &str) {
        self.record(name, |record| record.signals += 1);
        self.signalled.notify_all();
    }

    fn wait(&self, name: &str) -> Result<(), Failure> {
        let must_wait = |records: &mut HashMap<String, Record>| {
            let signalled = records.get_mut(name).filter(|record| record.signals > 0);
            signalled.map(|record| record.signals -= 1).is_none()
        };
        let records = self.records.lock().unwrap();
        let (_records, wait) = self.signalled.wait_timeout_while(records, TEST_TIMEOUT, must_wait).unwrap();
        if wait.timed_out() { Err(Failure::Fatal(format!("`wait {name}` timed out"))) } else { Ok(()) }
    }
}

fn state_name(state: State) -> &'static str {
    match state {
        State::NotStarted => "not-started",
        State::Started => "started",
        State::ShuttingDown => "shutting-down",
        State::Shutdown => "shutdown",
        State::Terminated => "terminated",
    }
}

fn as_invalid(error: impl Into<Failure>) -> Failure {
    match error.into() {
        Failure::Rejected => Failure::Invalid,
        other => other,
    }
}

/// Runs `handler` once, as the I/O handler of a pipe that is readable already.
fn watch_pipe(handler: impl Fn() + 'static) -> Result<(), Error> {
    let (reader, mut writer) = io::pipe()?;
    writer.write_all(b"!")?;
    local::watch(reader, Interest::READABLE, move |_, _| {
        handler();
        ControlFlow::Break(())
    })?;
    Ok(())
}
