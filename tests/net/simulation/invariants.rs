//! The rules for default behaviour in `docs/reliability.md`, as assertions on one connection of a scripted
//! run.

use std::time::Duration;

use ringloop::testing::Peer;
use ringloop::{CloseReason, Conn, State, local};

use super::state::{ConnFlags, ConnModel};

/// No close timeout is set below this.
pub const MIN_TIMEOUT: Duration = Duration::from_millis(200);
/// The bytes that the test network can deliver after receiving has stopped, plus the connection's read-ahead.
const INPUT_BURST: usize = (6 * 128 + 64) * 1024;
/// The maximum length of one write in the simulation.
pub const MAX_WRITE_LEN: usize = 256 * 1024;
/// How far a layer encodes ahead of the one below it.
const ENCODE_AHEAD: usize = 192 * 1024;

/// Rule 1: FIN means that the writer closed explicitly, or drained with no work in progress.
pub fn check_fin(peer: &Peer, model: &ConnModel) {
    if !peer.saw_eof() || model.has_flag(ConnFlags::PEER_CLOSED | ConnFlags::CLOSED_EXPLICITLY) {
        return;
    }
    let reason = peer.close_reason();
    if matches!(reason, Some(CloseReason::InputLimit(_))) || !model.has_flag(ConnFlags::OPEN_NOTIFIED) {
        return;
    }
    assert!(!reason.is_some_and(CloseReason::is_error), "{peer:?}: an error ended in FIN");
    assert!(!model.has_flag(ConnFlags::WAS_UNFINISHED), "{peer:?}: an unfinished stream ended in FIN");
    let has_served_input = model.input.consumed.get() >= model.input_at_drain.get();
    assert!(has_served_input, "{peer:?}: a drain discarded input and ended in FIN");
}

/// Rule 2: received input is delivered before the socket's error.
pub fn check_error(model: &ConnModel, conn: &Conn<'_>) {
    let unconsumed = model.delivered.get().saturating_sub(model.input.consumed.get());
    let has_stopped_reading = unconsumed.max(model.need.get()) > model.limits.get().input
        || model.has_flag(
            ConnFlags::CLOSED_EXPLICITLY
                | ConnFlags::PANICKED
                | ConnFlags::ABORTED
                | ConnFlags::DRAINING
                | ConnFlags::REPLY_DROPPED,
        );
    let is_timeout_elapsed =
        model.peer_closed_at.get().is_some_and(|closed_at| local::now() - closed_at >= MIN_TIMEOUT);
    // A link ends before `on_close`, and so does its pause.
    let may_be_paused = conn.is_paused() || model.linked.get().is_some();
    let is_stopping = local::event_loop().is_some_and(|event_loop| event_loop.state() > State::Started);
    let is_delivered = model.delivered.get() == model.input.produced.get() || model.is_input_delivered();
    // The budget closes a connection whose buffered input exceeds it. The socket's earlier error stays the reason.
    let buffered = model.input.outstanding().saturating_sub(conn.unread_len());
    let exceeds_budget = conn.is_paused() && buffered > ringloop::buffer_budget();
    assert!(
        is_delivered
            || exceeds_budget
            || has_stopped_reading
            || (is_timeout_elapsed && may_be_paused)
            || is_stopping,
        "an error was reported before the received input was delivered"
    );
}

/// Rule 3: a peer with undelivered input is not idle.
pub fn check_read_idle(model: &ConnModel) {
    let is_delivered = model.delivered.get() == model.input.produced.get();
    assert!(
        is_delivered || model.input.outstanding() < model.need.get(),
        "a peer with unread input was idle"
    );
}

/// Rule 3: after the longest timeout, a reset has closed the connection, in any state.
pub fn check_dead_peer(peer: &Peer, model: &ConnModel) {
    assert!(
        !model.has_flag(ConnFlags::PEER_RESET) || model.has_flag(ConnFlags::CLOSE_NOTIFIED),
        "{peer:?}: the connection is still open after a reset"
    );
}

/// Rule 4: `max_input` is enforced.
pub fn check_input(model: &ConnModel, delivered: usize) {
    assert!(
        delivered <= model.max_limits.get().input + INPUT_BURST,
        "{delivered} bytes of input were buffered"
    );
}

/// Rule 4: `max_output` is enforced, including writes from other threads.
pub fn check_output(model: &ConnModel, conn: &Conn<'_>) {
    let encoded = model.layer_count.get() * (ENCODE_AHEAD + MAX_WRITE_LEN);
    assert!(
        conn.backlog() <= model.max_limits.get().output + MAX_WRITE_LEN + encoded + model.file_bytes.get(),
        "the send queue exceeds max_output"
    );
}
