//! The caller's side of a shutdown: requesting it, and waiting for the loops to terminate.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::signals::{StopSignals, wake_signal_waiters};
use crate::error::Error;
use crate::task::{
    AbortedCounts, GroupShutdown, Remote, ShutdownRequest, State, StateWakers, check_may_block,
    is_pool_worker_of,
};

/// The default shutdown timeout. With the 0.5 s grace period, it is below the 10 s after which `docker stop`
/// kills the process.
pub const DEFAULT_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(9);

/// How long to wait for a loop after its deadline, so that it can reset connections and run its hooks.
const GRACE_PERIOD: Duration = Duration::from_millis(500);

/// A signal this soon after the first is treated as a duplicate. `timeout(1)`, for example, sends each twice.
const DUPLICATE_SIGNAL_WINDOW: Duration = Duration::from_millis(250);

/// Starts one shutdown of all `loops`. A loop that is already shutting down keeps its earlier request.
pub(super) fn request_shutdown(loops: &[Arc<Remote>], request: ShutdownRequest) {
    if loops[0].check_process().is_err() {
        return;
    }
    let group = GroupShutdown::new(loops.iter().cloned().map(Waker::from).collect());
    loops.iter().for_each(|remote| remote.request_shutdown(request, &group));
}

pub(super) fn request_graceful_shutdown(
    loops: &[Arc<Remote>],
    quiet_period: Duration,
    timeout: Duration,
) -> Result<(), Error> {
    loops[0].check_process()?;
    if quiet_period > timeout {
        return Err(Error::invalid(format_args!(
            "quiet_period ({quiet_period:?}) is longer than timeout ({timeout:?})"
        )));
    }
    request_shutdown(loops, ShutdownRequest::Graceful { quiet_period, timeout });
    Ok(())
}

/// Waits up to `timeout` in total, and returns whether every loop has terminated.
pub(super) fn await_termination(loops: &[Arc<Remote>], timeout: Duration) -> Result<bool, Error> {
    loops[0].check_process()?;
    if let Err(refusal) = check_may_block() {
        let has_terminated = loops.iter().all(|remote| remote.state() == State::Terminated);
        return if has_terminated { Ok(true) } else { Err(refusal.into()) };
    }
    let deadline = Instant::now().checked_add(timeout);
    Ok(loops.iter().all(|remote| remote.lifecycle.await_termination(deadline)))
}

/// Called when the owner of `loops` is dropped.
pub(super) fn shut_down_and_wait(loops: &[Arc<Remote>], timeout: Duration) {
    if loops.iter().all(|remote| remote.state() == State::NotStarted) {
        loops.iter().for_each(|remote| _ = remote.terminate_unstarted());
    }
    request_shutdown(loops, ShutdownRequest::AfterDrain { timeout });
    let would_wait_for_itself = loops.iter().any(|remote| is_pool_worker_of(remote));
    if check_may_block().is_ok() && loops[0].check_process().is_ok() && !would_wait_for_itself {
        await_deadline(loops);
    }
}

/// Shuts `loops` down on a signal or when one of them fails, and waits for termination or the deadline.
pub(super) fn run_until_signal(
    loops: &[Arc<Remote>],
    signals: &StopSignals,
    timeout: Duration,
) -> Result<(), Error> {
    loops.iter().for_each(|remote| remote.lifecycle.watch(wake_signal_waiters));
    let mut first_signal = None;
    let mut is_stopping = false;
    loop {
        let event_count = signals.event_count();
        let latest_signal = signals.last_signal_time();
        first_signal = first_signal.or(latest_signal);
        if !is_stopping && (first_signal.is_some() || find_failure(loops).is_some()) {
            is_stopping = true;
            stop_within(loops, timeout);
        }
        if latest_signal > first_signal.map(|first| first + DUPLICATE_SIGNAL_WINDOW) {
            stop_within(loops, Duration::ZERO);
        }
        let is_awaited = |remote: &&Arc<Remote>| {
            remote.state() < State::Terminated
                && remote.lifecycle.deadline().is_none_or(|deadline| Instant::now() < deadline)
        };
        let Some(awaited) = loops.iter().find(is_awaited) else { break };
        signals.wait(event_count, awaited.lifecycle.deadline());
    }
    await_deadline(loops);
    find_failure(loops).map_or(Ok(()), Err)
}

/// [`run_until_signal`] with a future for the signal.
pub(super) async fn run_until(
    loops: &[Arc<Remote>],
    stop: impl Future,
    timeout: Duration,
) -> Result<(), Error> {
    loops[0].check_process()?;
    loops.iter().for_each(|remote| remote.lifecycle.set_awaited());
    let mut stop = pin!(stop);
    // These only register the task's waker.
    let mut state_waiters: Vec<_> =
        loops.iter().map(|remote| remote.state_wakers.clone().wait_until(|| false)).collect();
    poll_fn(|context| {
        for waiter in &mut state_waiters {
            _ = Pin::new(waiter).poll(context);
        }
        if find_failure(loops).is_some() || stop.as_mut().poll(context).is_ready() {
            stop_within(loops, timeout);
        } else if loops.iter().any(|remote| remote.state() < State::ShuttingDown) {
            return Poll::Pending;
        }
        Poll::Ready(())
    })
    .await;
    // The caller may have no timers, and joining the loops' threads blocks.
    let is_done = Arc::new(AtomicBool::new(false));
    let wakers = Arc::<StateWakers>::default();
    let awaited = loops.to_vec();
    let done_flag = is_done.clone();
    let done_wakers = wakers.clone();
    let wait = move || {
        await_deadline(&awaited);
        done_flag.store(true, SeqCst);
        done_wakers.wake_all();
    };
    std::thread::Builder::new()
        .spawn(wait)
        .map_err(|error| Error::io("start a thread to await termination", error))?;
    wakers.wait_until(move || is_done.load(SeqCst)).await;
    find_failure(loops).map_or(Ok(()), Err)
}

fn stop_within(loops: &[Arc<Remote>], timeout: Duration) {
    request_shutdown(loops, ShutdownRequest::AfterDrain { timeout });
    loops.iter().for_each(|remote| remote.lifecycle.limit_deadline(timeout));
}

fn find_failure(loops: &[Arc<Remote>]) -> Option<Error> {
    loops.iter().find_map(|remote| remote.lifecycle.failure()).map(wrap_loop_error)
}

pub(super) fn wrap_loop_error(error: io::Error) -> Error {
    Error::io("run the event loop", error)
}

/// Waits for the shutdown in progress until its deadline plus `GRACE_PERIOD`. A loop that is still blocked
/// then is left running.
fn await_deadline(loops: &[Arc<Remote>]) {
    let has_ended = |remote: &Remote, grace| {
        remote.lifecycle.await_termination(remote.lifecycle.deadline().map(|deadline| deadline + grace))
    };
    // A loop that was busy at the request started its own timeout late, so expire it now.
    loops
        .iter()
        .filter(|remote| !has_ended(remote, Duration::ZERO))
        .for_each(|remote| remote.expire_deadline());
    let mut reports = Vec::new();
    for remote in loops.iter().filter(|remote| !has_ended(remote, GRACE_PERIOD)) {
        let Some(report) = remote.lifecycle.report() else { continue };
        report.add_running_loop(AbortedCounts {
            connections: remote.counters.connections.get() as usize,
            unsent_bytes: remote.counters.queued_output.get() as usize,
            blocking_jobs: remote.counters.blocking_jobs.get() as usize,
        });
        reports.push(report);
    }
    reports.iter().for_each(|report| report.log());
}
