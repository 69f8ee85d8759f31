//! Random peers, random layers and random handlers on the test loop.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringloop::testing::{Peer, TestLoop, for_each_seed};
use ringloop::{CloseReason, Conn, Options, State, local};

use super::invariants;
use super::random_handler::{
    MAX_WATER_MARK, RandomHandler, assert_only_injected_panics, random_duration, random_options,
    run_action_on_any_conn, set_paused,
};
use super::state::{ConnFlags, ConnModel, MAX_CONNECTIONS, SimulationState};
use crate::support::layers::XorLayer;
use crate::support::run_in_child;

const STEP_COUNT: usize = 80;
const MAX_TIMEOUT: Duration = Duration::from_secs(30);
const UPSTREAM: &str = "upstream.test:80";

struct Simulation {
    test: Rc<TestLoop>,
    state: Rc<SimulationState>,
    connections: Vec<(Peer, Rc<ConnModel>)>,
    /// The buffer budget, if it is low enough to be reached.
    budget: Option<usize>,
}

impl Simulation {
    fn open_connection(&mut self) {
        let model = self.state.add_model(None);
        let options = with_random_layers(random_options(&self.state, &model), &self.state, &model);
        let handler = RandomHandler { state: self.state.clone(), model: model.clone() };
        let peer = if self.state.one_in(4) {
            model.set_flag(ConnFlags::OUTBOUND | ConnFlags::CONNECT_PENDING, true);
            local::connect_with(UPSTREAM, options, handler).unwrap();
            self.test.dialled(UPSTREAM)
        } else {
            self.test.accept_with(options, handler)
        };
        model.id.get_or_init(|| peer.id());
        self.connections.push((peer, model));
    }

    /// Runs one random action. The loop may not have processed the previous one yet.
    fn run_step(&mut self) {
        let state = self.state.clone();
        let may_open =
            self.connections.len() < MAX_CONNECTIONS && self.test.handle().state() == State::Started;
        match state.random_below(400) {
            0..24 if may_open => self.open_connection(),
            24..70 => _ = local::execute(move || run_action_on_any_conn(&state)),
            70..100 => state.resolve_reply(),
            100..170 => self.test.turn(),
            170 => self.test.shut_down(),
            171..180 => self.test.stall(random_duration(&state)),
            _ => {
                let (peer, model) = &self.connections[state.random_below(self.connections.len())];
                run_peer_action(&state, peer, model);
            }
        }
    }

    fn close_all(&self, close: fn(&mut Conn<'_>)) {
        for (peer, model) in &self.connections {
            peer.id().with(|conn| {
                model.set_flag(ConnFlags::CLOSED_EXPLICITLY, true);
                close(conn);
            });
        }
    }

    /// Asserts that the idle loop has no overdue input, output or callback, and that its metrics match the
    /// models.
    fn check_invariants(&self) {
        assert_only_injected_panics(&self.test);
        let mut open_count = 0;
        let mut queued_bytes = 0;
        let mut buffered_bytes = 0;
        for (peer, model) in &self.connections {
            check_peer(peer, model);
            peer.id().with(|conn| {
                open_count += 1;
                queued_bytes += conn.backlog() as u64;
                invariants::check_output(model, conn);
                buffered_bytes += conn.backlog().saturating_sub(model.file_bytes.get())
                    + if conn.is_open() {
                        model.delivered.get().saturating_sub(model.input.consumed.get())
                    } else {
                        0
                    };
                // Near the budget, reads stop without `is_paused` being set.
                if self.budget.is_none() {
                    check_conn(peer, model, conn);
                }
            });
        }
        let small_buffer_slack = MAX_CONNECTIONS * 16 * 1024;
        assert!(
            self.budget.is_none_or(|budget| buffered_bytes <= budget + small_buffer_slack),
            "connections hold {buffered_bytes} bytes"
        );
        let metrics = self.test.handle().metrics();
        assert_eq!((metrics.connections, metrics.queued_output), (open_count, queued_bytes));
        let closed_count: u64 = metrics.closed_connections().map(|(_, count)| count).sum();
        assert_eq!(open_count + closed_count, self.connections.len() as u64);
    }

    /// Ends every pause and stall, after which all input and output must be delivered.
    fn close_with_active_peers(&self) {
        self.state.remaining_actions.set(0);
        self.state.cancel_replies();
        for (peer, model) in &self.connections {
            if model.has_flag(ConnFlags::CONNECT_PENDING) {
                model.set_flag(ConnFlags::CONNECT_PENDING, false);
                peer.accept();
            }
            peer.resume();
            model.set_flag(ConnFlags::PEER_STALLED, false);
            model.set_flag(ConnFlags::PEER_SENT_EOF, true);
            peer.half_close();
            peer.id().with(|conn| set_paused(model, conn, false));
        }
        self.test.settle();
        self.check_invariants();
        self.close_all(|conn| conn.finish());
        // The budget's enforcement timer fires once more.
        self.test.advance(self.budget.map_or(Duration::ZERO, |_| Duration::from_millis(100)));
        assert_eq!(self.test.handle().metrics().pending_timers, 0, "a timer outlived its connection");
    }

    /// Closes every connection with no further action by the peers, so that some can only end by a timeout.
    fn close_with_idle_peers(&self) {
        self.state.remaining_actions.set(0);
        self.test.advance(MAX_TIMEOUT);
        self.connections.iter().for_each(|(peer, model)| invariants::check_dead_peer(peer, model));
        self.state.cancel_replies();
        self.close_all(|conn| conn.close());
        self.test.advance(MAX_TIMEOUT);
    }
}

/// Adds up to three random `XorLayer` layers. Half of the connections get none.
pub fn with_random_layers(options: Options, state: &SimulationState, model: &ConnModel) -> Options {
    (0..state.random_below(6).saturating_sub(2)).fold(options, |options, _| {
        let bits = if state.one_in(2) { 0 } else { state.random_below(256) as u8 };
        let keeps_messages = state.one_in(3);
        // A message is no longer than the lowest `max_input`.
        let step = if keeps_messages { 1000 } else { 1000 + state.random_size(18) };
        model.flipped_bits.set(model.flipped_bits.get() ^ bits);
        model.layer_count.set(model.layer_count.get() + 1);
        model.set_flag(ConnFlags::HAS_OVERHEAD, keeps_messages);
        options.layer(move || XorLayer { bits, step, keeps_messages })
    })
}

pub fn flip_bits(bytes: &[u8], model: &ConnModel) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    if model.flipped_bits.get() != 0 {
        XorLayer::apply(model.flipped_bits.get(), &mut bytes);
    }
    bytes
}

fn run_peer_action(state: &SimulationState, peer: &Peer, model: &ConnModel) {
    if model.has_flag(ConnFlags::CONNECT_PENDING) {
        model.set_flag(ConnFlags::CONNECT_PENDING, false);
        return if state.one_in(5) { peer.refuse() } else { peer.accept() };
    }
    match state.random_below(60) {
        0..32 if !model.has_flag(ConnFlags::PEER_SENT_EOF) => {
            model.input.produce(state.random_size(18), |bytes| {
                peer.send(flip_bits(bytes, model));
                true
            })
        }
        32..42 => {
            model.set_flag(ConnFlags::PEER_STALLED, true);
            if state.one_in(2) { peer.stall() } else { peer.allow(state.random_size(17)) }
        }
        42..54 => {
            model.set_flag(ConnFlags::PEER_STALLED, false);
            peer.resume();
        }
        54..58 => {
            model.set_flag(ConnFlags::PEER_SENT_EOF, true);
            peer.half_close();
        }
        58.. => {
            let was_closed = model.has_flag(ConnFlags::PEER_CLOSED);
            model.set_flag(ConnFlags::PEER_SENT_EOF | ConnFlags::PEER_CLOSED, true);
            model.peer_closed_at.set(model.peer_closed_at.get().or(Some(local::now())));
            if state.one_in(2) {
                peer.close();
            } else {
                // On Linux, a peer that has already closed its socket cannot send a reset on its own.
                model.set_flag(ConnFlags::PEER_RESET, !was_closed || model.has_flag(ConnFlags::PEER_RESET));
                peer.reset();
            }
        }
        _ => {}
    }
}

fn check_peer(peer: &Peer, model: &ConnModel) {
    let mut received = flip_bits(&peer.read(), model);
    // A write that exceeds the budget returns false, though a prefix of it may have been sent.
    if matches!(peer.close_reason(), Some(CloseReason::MemoryLimit(_))) {
        received.truncate(model.output.outstanding());
    }
    model.output.consume(&received, received.len());
    invariants::check_fin(peer, model);
    assert_eq!(
        model.has_flag(ConnFlags::CLOSE_NOTIFIED),
        model.has_flag(ConnFlags::DROPPED),
        "{peer:?}: the handler must be dropped exactly when on_close has run"
    );
    if model.has_flag(ConnFlags::PEER_CLOSED) || !model.has_flag(ConnFlags::OPEN_NOTIFIED) {
        return;
    }
    assert!(!peer.saw_eof() || model.output.outstanding() == 0, "{peer:?}: EOF came before the last byte");
    if matches!(peer.close_reason(), Some(CloseReason::Local | CloseReason::Peer)) {
        assert!(peer.saw_eof(), "{peer:?}: an orderly close sent no EOF");
    }
}

fn check_conn(peer: &Peer, model: &ConnModel, conn: &mut Conn<'_>) {
    if !model.has_flag(ConnFlags::OPEN_NOTIFIED) {
        return assert!(model.has_flag(ConnFlags::CONNECT_PENDING), "{peer:?}: on_open is overdue");
    }
    assert!(
        conn.backlog() == 0 || model.has_flag(ConnFlags::PEER_STALLED),
        "{peer:?}: output is queued although the peer is reading"
    );
    if !model.has_flag(ConnFlags::PEER_CLOSED) {
        let overhead = conn.backlog().checked_sub(model.output.outstanding());
        assert!(
            overhead.is_some_and(|bytes| bytes == 0 || model.has_flag(ConnFlags::HAS_OVERHEAD)),
            "{peer:?}: output was lost"
        );
    }
    if !conn.is_open() {
        return assert_eq!(peer.unsent(), 0, "{peer:?}: a closing connection stopped reading");
    }
    if !model.has_flag(ConnFlags::WRITE_SHUT_DOWN | ConnFlags::PEER_CLOSED) {
        assert_ne!(
            conn.is_writable(),
            model.has_flag(ConnFlags::UNWRITABLE_NOTIFIED),
            "{peer:?}: writability is overdue"
        );
    }
    if model.has_flag(ConnFlags::DRAINING) {
        return;
    }
    let linked = model.linked.get();
    if conn.is_paused() {
        let linked_queue_len = linked.and_then(|linked| linked.with(|conn| conn.backlog()));
        let has_cause = model.has_flag(ConnFlags::PAUSED_BY_HANDLER)
            || conn.backlog() + linked_queue_len.unwrap_or(0) > 0;
        return assert!(
            has_cause,
            "{peer:?}: reads are paused with no pause_reading call and no queued output"
        );
    }
    // An empty write tells whether writes are still accepted.
    let is_full = |conn: &mut Conn<'_>| conn.backlog() > MAX_WATER_MARK && conn.write(&[]);
    let must_pause = linked.and_then(|linked| linked.with(is_full));
    assert!(
        !must_pause.unwrap_or_else(|| is_full(conn) && !model.has_flag(ConnFlags::OUTBOUND)),
        "{peer:?}: reads are not paused although the send queue exceeds {MAX_WATER_MARK} bytes"
    );
    assert!(
        peer.unsent() == 0 && model.is_input_delivered(),
        "{peer:?}: input is undelivered although reads are not paused"
    );
    assert_eq!(
        model.has_flag(ConnFlags::EOF_NOTIFIED),
        model.has_flag(ConnFlags::PEER_SENT_EOF),
        "{peer:?}: on_eof is overdue"
    );
}

/// Returns the trace.
fn run_simulation(seed: u64, budget: Option<usize>) -> String {
    let test = TestLoop::new().allow_panics();
    let state = SimulationState::new(seed);
    // Some runs are unscrambled, since complete sends reach code paths that partial sends rarely do.
    let test = if state.one_in(4) { test } else { test.scrambled(seed) };
    let mut simulation =
        Simulation { test: Rc::new(test), state: state.clone(), connections: Vec::new(), budget };
    let test = simulation.test.clone();
    simulation.open_connection();
    for _ in 0..STEP_COUNT {
        state.remaining_actions.set(30);
        test.together(|| (0..=state.random_below(5)).for_each(|_| simulation.run_step()));
        if state.one_in(8) {
            test.advance(random_duration(&state));
        }
        simulation.check_invariants();
    }
    match state.random_below(5) {
        0 => test.shut_down(),
        1 => test.handle().shutdown_now(),
        2 => simulation.close_with_idle_peers(),
        _ => simulation.close_with_active_peers(),
    }
    if test.handle().state() > State::Started {
        test.advance(Duration::from_secs(15));
        assert_eq!(test.handle().state(), State::Terminated);
    }
    simulation.check_invariants();
    assert!(
        simulation.connections.iter().all(|(_, model)| model.has_flag(ConnFlags::CLOSE_NOTIFIED)),
        "on_close never came"
    );
    assert_eq!(test.open_sockets(), 0, "a socket leaked");
    assert_eq!(Arc::strong_count(&state.token), 1, "a closure or a shared buffer leaked");
    test.trace()
}

#[test]
fn random_runs_preserve_stream_callback_and_resource_invariants() {
    for_each_seed(300, |seed| drop(run_simulation(seed, None)));
}

#[test]
fn random_runs_stay_within_the_buffer_budget() {
    run_in_child(|| {
        const BUDGET: usize = 128 * 1024;
        ringloop::set_buffer_budget(BUDGET);
        let mut memory_limit_count = 0;
        for_each_seed(100, |seed| {
            memory_limit_count += run_simulation(seed, Some(BUDGET)).matches("memory_limit").count()
        });
        assert!(memory_limit_count > 0, "the budget was never reached");
    });
}

#[test]
fn the_same_seed_gives_the_same_trace() {
    let traces: Vec<_> = (0..10).map(|seed| run_simulation(seed, None)).collect();
    assert!(traces == (0..10).map(|seed| run_simulation(seed, None)).collect::<Vec<_>>());
    assert!(traces.windows(2).all(|pair| pair[0] != pair[1]));
}
