//! A handler that makes random API calls, and asserts the guarantees of each callback.

use std::panic::resume_unwind;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringloop::testing::TestLoop;
use ringloop::{Bytes, CloseReason, Conn, Handler, Idle, IdleKind, Options};

use super::invariants::{self, MIN_TIMEOUT};
use super::state::{BufferLimits, ConnFlags, ConnModel, PendingReply, SimulationState, get_file_range};
use crate::support::NoopHandler;

/// No water mark or pause mark is set above this.
pub const MAX_WATER_MARK: usize = 64 * 1024;

const INJECTED_PANIC: &str = "injected";

pub struct RandomHandler {
    pub state: Rc<SimulationState>,
    pub model: Rc<ConnModel>,
}

struct TrackedBytes {
    bytes: &'static [u8],
    _token: Arc<()>,
}

impl AsRef<[u8]> for TrackedBytes {
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

pub fn random_duration(state: &SimulationState) -> Duration {
    Duration::from_millis(state.random_size(14) as u64)
}

pub fn random_options(state: &SimulationState, model: &ConnModel) -> Options {
    let mut limits = BufferLimits::DEFAULT;
    let options = (0..state.random_below(6)).fold(Options::new(), |options, _| {
        let size = state.random_size(MAX_WATER_MARK.ilog2() as usize);
        let duration = MIN_TIMEOUT + random_duration(state);
        match state.random_below(9) {
            0 | 1 => options.water_marks(state.random_below(size + 1), size),
            2 => options.pause_above(size),
            3 => {
                limits.output = 1000 + 4 * size;
                options.max_output(limits.output)
            }
            4 => {
                limits.input = 1000 + 4 * size;
                options.max_input(limits.input)
            }
            5 => options
                .idle([IdleKind::Read, IdleKind::Write, IdleKind::All][state.random_below(3)], duration),
            6 => options.write_timeout(duration),
            7 => options.close_timeout(duration),
            _ if model.id.get().is_none() => options.connect_timeout(duration),
            _ => options,
        }
    });
    model.limits.set(limits);
    let BufferLimits { input, output } = model.max_limits.get();
    model.max_limits.set(BufferLimits { input: input.max(limits.input), output: output.max(limits.output) });
    options
}

/// A failed assertion is a panic in a handler, which the loop catches, so it must be collected here.
#[track_caller]
pub fn assert_only_injected_panics(test: &TestLoop) {
    let unexpected: Vec<_> = test.take_panics().into_iter().filter(|text| text != INJECTED_PANIC).collect();
    assert!(unexpected.is_empty(), "{unexpected:?}");
}

/// Runs a random action on a random connection, from a callback or from a task.
pub fn run_action_on_any_conn(state: &SimulationState) {
    let model = state.random_model();
    if let Some(id) = model.id.get() {
        id.with(|conn| run_random_action(state, &model, conn));
    }
}

fn run_random_action(state: &SimulationState, model: &Rc<ConnModel>, conn: &mut Conn<'_>) {
    let token = state.token.clone();
    match state.random_below(100) {
        0..44 => write_random_bytes(state, model, conn),
        44..47 if model.has_flag(ConnFlags::OPEN_NOTIFIED) && !model.has_flag(ConnFlags::CLOSE_NOTIFIED) => {
            watch_flush(model, conn, token)
        }
        // An empty write tells whether writes are still accepted.
        47..50 if !model.has_flag(ConnFlags::USES_HANDLE) && conn.write(&[]) => {
            model.stream_remaining.set(state.random_size(20));
            write_while_writable(model, conn);
        }
        50..54 => conn.flush(),
        54..62 => set_paused(model, conn, true),
        62..76 => set_paused(model, conn, false),
        76..81 => link_to_random_conn(state, model, conn),
        81..83 => conn.set_options(random_options(state, model)).unwrap(),
        83..89 if model.has_flag(ConnFlags::OPEN_NOTIFIED) => {
            conn.schedule(random_duration(state), move |handler: &mut RandomHandler, conn| {
                handler.on_deferred_call(conn, token)
            });
        }
        89..95 if model.has_flag(ConnFlags::OPEN_NOTIFIED) => {
            let pending_token = conn.write(&[]).then(|| model.pending_replies.clone());
            let is_required = pending_token.is_some();
            let reply = conn.defer(move |handler: &mut RandomHandler, conn, ()| {
                drop(pending_token);
                handler.on_deferred_call(conn, token);
            });
            state.replies.borrow_mut().push(PendingReply { reply, model: model.clone(), is_required });
        }
        95.. => close_randomly(state, model, conn),
        _ => {}
    }
}

fn write_random_bytes(state: &SimulationState, model: &ConnModel, conn: &mut Conn<'_>) {
    model.output.produce(state.random_size(18), |bytes| {
        let shared = || Bytes::from_owner(TrackedBytes { bytes, _token: state.token.clone() });
        match (model.has_flag(ConnFlags::USES_HANDLE), state.random_below(5)) {
            (false, 2) => {
                model.file_bytes.set(model.file_bytes.get() + bytes.len());
                let (file, range) = get_file_range(bytes);
                conn.write_file(file, range).is_ok()
            }
            (false, 0) => conn.write_message(bytes),
            (false, 1) => conn.write_shared(shared()),
            (false, _) => conn.write(bytes),
            (true, 0) => conn.handle().write_message(bytes),
            (true, 1) => conn.handle().write_shared(shared()),
            (true, _) => conn.handle().write(bytes),
        }
    });
}

fn watch_flush(model: &ConnModel, conn: &mut Conn<'_>, token: Arc<()>) {
    let (completed, number) = model.flushes.get();
    let written = model.output.produced.get();
    model.flushes.set((completed, number + 1));
    conn.when_flushed(move |RandomHandler { model, .. }: &mut RandomHandler, conn, result| {
        let (completed, requested) = model.flushes.get();
        assert_eq!(completed, number, "flushes completed out of order");
        model.flushes.set((completed + 1, requested));
        let is_exact = result.is_ok() && !model.has_flag(ConnFlags::HAS_OVERHEAD | ConnFlags::USES_HANDLE);
        assert!(
            !is_exact || conn.backlog() <= model.output.produced.get() - written,
            "a flush completed before its bytes were sent"
        );
        drop(token);
    });
}

fn write_while_writable(model: &ConnModel, conn: &mut Conn<'_>) {
    while model.stream_remaining.get() > 0 && conn.is_writable() {
        let length = model.stream_remaining.get().min(20_000);
        model.stream_remaining.set(model.stream_remaining.get() - length);
        model.output.produce(length, |bytes| conn.write(bytes));
    }
}

fn start_drain(model: &ConnModel, conn: &mut Conn<'_>) {
    if !model.has_flag(ConnFlags::DRAINING) {
        model.input_at_drain.set(model.input.produced.get());
    }
    model.set_flag(ConnFlags::DRAINING, true);
    conn.drain();
}

pub fn set_paused(model: &ConnModel, conn: &mut Conn<'_>, paused: bool) {
    if model.has_flag(ConnFlags::PAUSED_BY_HANDLER) && !paused {
        model.set_flag(ConnFlags::REDELIVERY_PENDING, true);
    }
    model.set_flag(ConnFlags::PAUSED_BY_HANDLER, paused);
    if paused { conn.pause_reading() } else { conn.resume_reading() }
}

fn link_to_random_conn(state: &SimulationState, model: &ConnModel, conn: &mut Conn<'_>) {
    let other = state.random_model();
    let id = conn.id();
    let Some(&other_id) = other.id.get() else { return };
    if id != other_id && conn.link(other_id) {
        for earlier in state.models.borrow().iter() {
            earlier.linked.set(earlier.linked.get().filter(|linked| ![id, other_id].contains(linked)));
        }
        model.linked.set(Some(other_id));
        other.linked.set(Some(id));
    }
}

fn close_randomly(state: &SimulationState, model: &ConnModel, conn: &mut Conn<'_>) {
    let choice = state.random_below(6);
    if choice < 5 {
        model.set_flag(ConnFlags::CLOSED_EXPLICITLY, true);
    }
    match choice {
        0 | 1 => model.set_flag(
            ConnFlags::WRITE_SHUT_DOWN,
            conn.shutdown_write() || model.has_flag(ConnFlags::WRITE_SHUT_DOWN),
        ),
        2 => conn.finish(),
        3 => conn.close(),
        4 => conn.close_with_error("injected error"),
        _ => {
            model.set_flag(ConnFlags::ABORTED, true);
            conn.abort();
        }
    }
}

impl RandomHandler {
    /// Runs up to three random actions, and may then panic. Every callback calls this.
    fn run_random_actions(&self, conn: &mut Conn<'_>) {
        let Self { state, model } = self;
        assert!(!state.is_in_callback.replace(true), "one callback ran inside another");
        let count = state.random_below(4).min(state.remaining_actions.get());
        state.remaining_actions.set(state.remaining_actions.get() - count);
        for _ in 0..count {
            if state.one_in(4) {
                run_action_on_any_conn(state)
            } else {
                run_random_action(state, model, conn)
            }
        }
        state.is_in_callback.set(false);
        if count > 0 && state.one_in(150) {
            model.set_flag(ConnFlags::PANICKED, true);
            // Unlike `panic!`, this prints nothing.
            resume_unwind(Box::new(INJECTED_PANIC));
        }
    }

    #[track_caller]
    fn assert_callback_allowed(&self) {
        assert!(self.model.has_flag(ConnFlags::OPEN_NOTIFIED), "a callback came before on_open");
        assert!(!self.model.has_flag(ConnFlags::CLOSE_NOTIFIED), "a callback came after on_close");
        assert!(
            !self.model.has_flag(ConnFlags::PANICKED | ConnFlags::ABORTED),
            "a callback came after a panic or an abort"
        );
    }

    #[track_caller]
    fn assert_may_read(&self, conn: &Conn<'_>) {
        self.assert_callback_allowed();
        assert!(!self.model.has_flag(ConnFlags::EOF_NOTIFIED), "input came after on_eof");
        assert!(
            !self.model.has_flag(ConnFlags::PAUSED_BY_HANDLER) && !conn.is_paused(),
            "input came during a pause"
        );
        assert!(conn.is_open(), "input came after a close");
    }

    /// Ends `on_eof` and `on_shutdown` with a random choice of `drain` (the default), `finish` or nothing.
    fn choose_close_mode(&self, conn: &mut Conn<'_>) {
        match self.state.random_below(4) {
            0 => {}
            1 => {
                self.model.set_flag(ConnFlags::CLOSED_EXPLICITLY, true);
                conn.finish();
            }
            _ => start_drain(&self.model, conn),
        }
    }

    fn on_deferred_call(&self, conn: &mut Conn<'_>, _token: Arc<()>) {
        self.assert_callback_allowed();
        self.run_random_actions(conn);
    }
}

impl Handler for RandomHandler {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        assert!(
            !self.model.has_flag(ConnFlags::CLOSE_NOTIFIED | ConnFlags::CONNECT_PENDING),
            "on_open came after on_close or before the connect completed"
        );
        self.model.set_flag_once(ConnFlags::OPEN_NOTIFIED);
        assert_eq!(*self.model.id.get_or_init(|| conn.id()), conn.id());
        self.run_random_actions(conn);
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let Self { state, model } = &*self;
        self.assert_may_read(conn);
        assert!(data.len() >= model.need.take().max(1), "on_data got fewer bytes than `need`");
        invariants::check_input(model, data.len());
        let end = model.input.consumed.get() + data.len();
        assert!(model.delivered.replace(end) <= end, "on_data omitted input that had been delivered before");
        let consumed = if state.one_in(3) { state.random_below(data.len() + 1) } else { data.len() };
        model.input.consume(data, consumed);
        model.set_flag(ConnFlags::REDELIVERY_PENDING, false);
        if state.one_in(8) {
            model.need.set(1 + state.random_size(12));
            conn.need(model.need.get());
            model.set_flag(ConnFlags::REDELIVERY_PENDING, consumed > 0);
        }
        self.run_random_actions(conn);
        consumed
    }

    fn on_eof(&mut self, conn: &mut Conn<'_>, unconsumed: &[u8]) {
        self.assert_may_read(conn);
        self.model.set_flag_once(ConnFlags::EOF_NOTIFIED);
        assert!(self.model.has_flag(ConnFlags::PEER_SENT_EOF), "on_eof came while the peer was open");
        self.model.input.consume(unconsumed, unconsumed.len());
        assert_eq!(self.model.input.outstanding(), 0, "on_eof came before the end of the input");
        self.run_random_actions(conn);
        if !unconsumed.is_empty() && self.state.one_in(4) {
            self.model.set_flag(ConnFlags::DRAINING | ConnFlags::LOST_DATA, true);
            // `NoopHandler` has the default `on_eof`.
            return NoopHandler.on_eof(conn, unconsumed);
        }
        self.choose_close_mode(conn);
    }

    fn on_writability(&mut self, conn: &mut Conn<'_>, writable: bool) {
        self.assert_callback_allowed();
        assert_eq!(
            self.model.has_flag(ConnFlags::UNWRITABLE_NOTIFIED),
            writable,
            "writability did not alternate"
        );
        assert!(conn.is_writable() || !writable, "on_writability(true) came while is_writable() was false");
        self.model.set_flag(ConnFlags::UNWRITABLE_NOTIFIED, !writable);
        invariants::check_output(&self.model, conn);
        write_while_writable(&self.model, conn);
        self.run_random_actions(conn);
    }

    fn on_idle(&mut self, conn: &mut Conn<'_>, idle: Idle) {
        self.assert_callback_allowed();
        if idle.kind != IdleKind::Write {
            invariants::check_read_idle(&self.model);
        }
        self.run_random_actions(conn);
    }

    fn on_shutdown(&mut self, conn: &mut Conn<'_>) {
        self.assert_callback_allowed();
        self.model.set_flag_once(ConnFlags::SHUTDOWN_NOTIFIED);
        self.run_random_actions(conn);
        self.choose_close_mode(conn);
    }

    fn on_close(&mut self, conn: &mut Conn<'_>, reason: CloseReason) {
        let model = &self.model;
        model.set_flag_once(ConnFlags::CLOSE_NOTIFIED);
        assert_eq!(model.flushes.get().0, model.flushes.get().1, "a flush was still pending in on_close");
        assert!(
            model.has_flag(ConnFlags::OPEN_NOTIFIED | ConnFlags::OUTBOUND),
            "an accepted connection had no on_open"
        );
        let has_cause = match reason {
            CloseReason::Peer => model.has_flag(ConnFlags::EOF_NOTIFIED),
            CloseReason::Aborted => model.has_flag(ConnFlags::ABORTED),
            CloseReason::Panic => model.has_flag(ConnFlags::PANICKED),
            CloseReason::ReplyDropped => model.has_flag(ConnFlags::REPLY_DROPPED),
            CloseReason::Io(_) => model.has_flag(ConnFlags::PEER_CLOSED),
            CloseReason::ConnectFailed(_) => !model.has_flag(ConnFlags::OPEN_NOTIFIED),
            CloseReason::WriteTimeout | CloseReason::CloseTimeout => model.has_flag(ConnFlags::PEER_STALLED),
            _ => true,
        };
        assert!(has_cause, "no recorded event causes {reason:?}");
        if matches!(reason, CloseReason::Io(_)) && model.peer_closed_at.get().is_some() {
            invariants::check_error(model, conn);
        }
        let is_busy = model.stream_remaining.get() > 0 || Rc::strong_count(&model.pending_replies) > 1;
        model.set_flag(
            ConnFlags::WAS_UNFINISHED,
            is_busy || model.has_flag(ConnFlags::PANICKED | ConnFlags::ABORTED | ConnFlags::LOST_DATA),
        );
        assert!(!conn.write(b"late"), "a write was accepted in on_close");
        self.run_random_actions(conn);
    }
}

impl Drop for RandomHandler {
    fn drop(&mut self) {
        self.model.set_flag(ConnFlags::DROPPED, true);
    }
}
