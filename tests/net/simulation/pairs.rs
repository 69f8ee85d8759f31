//! Random handlers at both ends of each connection, with no layers or with random stacks of layers. Some
//! pairs are connected through a relay.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ringloop::testing::{Peer, TestLoop, for_each_seed};
use ringloop::{CloseReason, Options, local};

use super::random_handler::{RandomHandler, assert_only_injected_panics, run_action_on_any_conn};
use super::state::{BufferLimits, ConnFlags, ConnModel, SimulationState};
use crate::support::NoopHandler;
use crate::support::layers::{HandshakeOnlyLayer, PacketLayer, XorLayer};

const PAIR_COUNT: usize = 4;
/// Each step advances the clock by 1 ms, so no timeout expires.
const STEP_COUNT: usize = 60;
const SERVER_ADDRESS: &str = "server.test:443";

type PairEnd = (Peer, Rc<ConnModel>);

fn open_pair(
    test: &TestLoop,
    state: &Rc<SimulationState>,
    [client_options, server_options]: [Options; 2],
) -> [PairEnd; 2] {
    let client = state.add_model(None);
    let server = state.add_model(Some(&client));
    let handler = |model: &Rc<ConnModel>| RandomHandler { state: state.clone(), model: model.clone() };
    local::connect_with(SERVER_ADDRESS, client_options, handler(&client)).unwrap();
    let ends = [
        (test.dialled(SERVER_ADDRESS), client),
        (test.accept_with(server_options, handler(&server)), server),
    ];
    if state.one_in(3) {
        let relay = [test.accept(NoopHandler), test.accept(NoopHandler)];
        relay[0].id().with(|conn| conn.relay(relay[1].id()));
        ends.iter().zip(&relay).for_each(|((end, _), side)| end.join(side));
    } else {
        ends[0].0.join(&ends[1].0);
    }
    for (peer, model) in &ends {
        model.id.get_or_init(|| peer.id());
        model.max_limits.set(BufferLimits::DEFAULT);
        // Any of these may become true, depending on the other handler.
        model.set_flag(
            ConnFlags::OUTBOUND | ConnFlags::PEER_SENT_EOF | ConnFlags::PEER_CLOSED | ConnFlags::HAS_OVERHEAD,
            true,
        );
    }
    ends
}

fn check_end((peer, model): &PairEnd, (other, other_model): &PairEnd) {
    let is_reading = peer.id().with(|conn| conn.is_open() && !conn.is_paused()) == Some(true);
    if is_reading {
        assert!(model.has_flag(ConnFlags::OPEN_NOTIFIED), "{peer:?}: on_open is overdue");
        assert!(model.is_input_delivered(), "{peer:?}: input is undelivered although reads are not paused");
        let has_finished = other.close_reason().is_some() || other_model.has_flag(ConnFlags::WRITE_SHUT_DOWN);
        assert!(model.has_flag(ConnFlags::EOF_NOTIFIED) || !has_finished, "{peer:?}: on_eof is overdue");
    }
    let has_other_failed = other_model
        .has_flag(ConnFlags::ABORTED | ConnFlags::PANICKED | ConnFlags::REPLY_DROPPED | ConnFlags::LOST_DATA)
        || !other_model.has_flag(ConnFlags::OPEN_NOTIFIED)
        || matches!(other.close_reason(), Some(CloseReason::OutputLimit(_)));
    let has_cause = match peer.close_reason() {
        Some(CloseReason::Truncated) if model.has_flag(ConnFlags::LOST_DATA) => true,
        Some(CloseReason::Io(_) | CloseReason::Truncated) => has_other_failed,
        Some(CloseReason::Protocol(error)) => has_other_failed || error.to_string() == "injected error",
        _ => true,
    };
    let hit_input_limit =
        matches!(other.close_reason(), Some(CloseReason::InputLimit(_) | CloseReason::FrameLimit(_)));
    if model.has_flag(ConnFlags::EOF_NOTIFIED)
        && other_model.has_flag(ConnFlags::OPEN_NOTIFIED)
        && !hit_input_limit
    {
        let drained_cleanly =
            other_model.has_flag(ConnFlags::DRAINING) && !other_model.has_flag(ConnFlags::WAS_UNFINISHED);
        assert!(
            other_model.has_flag(ConnFlags::CLOSED_EXPLICITLY) || drained_cleanly,
            "{other:?} sent EOF without an explicit close or a complete drain"
        );
    }
    assert!(has_cause, "{peer:?} failed, though {other:?} did not abort, panic or lose data");
}

/// `options` returns the options of the client and of the server.
fn run_simulation(seed: u64, options: impl Fn(&SimulationState) -> [Options; 2]) {
    let test = TestLoop::new().allow_panics();
    let state = SimulationState::new(seed);
    let test = if state.one_in(4) { test } else { test.scrambled(seed) };
    let mut pairs = Vec::new();
    for step in 0..STEP_COUNT {
        state.remaining_actions.set(30);
        test.together(|| {
            if step % (STEP_COUNT / PAIR_COUNT) == 0 {
                pairs.push(open_pair(&test, &state, options(&state)));
            }
            for _ in 0..state.random_below(12) {
                match state.random_below(8) {
                    0 => state.resolve_reply(),
                    1..4 => test.turn(),
                    _ => run_action_on_any_conn(&state),
                }
            }
        });
        test.advance(Duration::from_millis(1));
        assert_only_injected_panics(&test);
        for [client, server] in &pairs {
            check_end(client, server);
            check_end(server, client);
        }
    }
    state.remaining_actions.set(0);
    state.cancel_replies();
    pairs.iter().flatten().for_each(|(peer, _)| _ = peer.id().with(|conn| conn.finish()));
    test.settle();
    assert_only_injected_panics(&test);
    let metrics = test.handle().metrics();
    assert_eq!(
        (test.open_sockets(), metrics.connections, metrics.queued_output, metrics.pending_timers),
        (0, 0, 0, 0)
    );
    assert_eq!(Arc::strong_count(&state.token), 1, "a closure or a shared buffer leaked");
}

#[test]
fn two_random_handlers_receive_each_others_bytes() {
    for_each_seed(100, |seed| run_simulation(seed, |_| Default::default()));
}

/// Adds one layer to the options of both ends.
type AddLayer = Box<dyn Fn(&SimulationState, [Options; 2]) -> [Options; 2]>;

#[cfg(feature = "tls")]
fn make_tls_adder() -> AddLayer {
    use crate::support::pki;

    let identity = pki::Identity::new();
    let server = Arc::new(identity.server_config());
    Box::new(move |state, [client_options, server_options]| {
        let version = rustls::ALL_VERSIONS[state.random_below(rustls::ALL_VERSIONS.len())];
        let client = pki::client_builder(&[version]).with_root_certificates(identity.roots());
        [
            client_options.tls_client(client.with_no_client_auth(), "localhost".try_into().unwrap()),
            server_options.tls_server(server.clone()),
        ]
    })
}

#[test]
fn two_random_handlers_receive_each_others_bytes_through_any_stack_of_layers() {
    let layers: &[AddLayer] = &[
        Box::new(|_, ends| ends.map(|end| end.layer(|| HandshakeOnlyLayer))),
        Box::new(|_, ends| ends.map(|end| end.layer(PacketLayer::default))),
        Box::new(|state, ends| {
            let flip = XorLayer {
                bits: state.random_below(2) as u8,
                step: 1000 + state.random_size(18),
                keeps_messages: state.one_in(2),
            };
            ends.map(|end| end.layer(move || flip))
        }),
        #[cfg(feature = "tls")]
        make_tls_adder(),
        #[cfg(feature = "websocket")]
        Box::new(|_, [client_options, server_options]| {
            use ringloop::websocket::WebSocket;
            [
                client_options.layer(WebSocket::client("server.test", "/")),
                server_options.layer(WebSocket::server()),
            ]
        }),
    ];
    let random_stack = |state: &SimulationState| {
        (0..=state.random_below(3))
            .fold(Default::default(), |ends, _| layers[state.random_below(layers.len())](state, ends))
    };
    for_each_seed(100, |seed| run_simulation(seed, random_stack));
}
