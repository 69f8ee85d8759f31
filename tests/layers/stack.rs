//! User-defined layers and the layer stack.

use std::cell::RefCell;
use std::io::Write;
use std::rc::Rc;
use std::time::Duration;

use ringloop::testing::{Peer, TestLoop};
use ringloop::{Broadcast, Bytes, CloseReason, Conn, Handler, LayerError, LayerFactory, Message, Options};

use crate::support::layers::*;
use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

fn encode_packets(packets: &[(u8, &str)]) -> Vec<u8> {
    packets.iter().flat_map(|(kind, body)| PacketLayer::packet(*kind, body)).collect()
}

fn packet_options() -> Options {
    Options::new().layer(PacketLayer::default)
}

fn accept_and_handshake(test: &TestLoop, options: Options, handler: impl Handler) -> Peer {
    let peer = test.accept_with(options, handler);
    assert_eq!(peer.ask(encode_packets(&[(b'H', "")])), encode_packets(&[(b'H', "")]));
    peer
}

#[track_caller]
fn get_close_message(peer: &Peer) -> String {
    peer.close_reason().expect("the connection is still open").to_string()
}

struct EchoMessages;

impl Handler for EchoMessages {
    fn on_message(&mut self, conn: &mut Conn<'_>, message: Message<'_>) {
        conn.write_message(message);
    }
}

struct GreetingHandler;

impl Handler for GreetingHandler {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        conn.write(b"hi");
    }
}

#[test]
fn layers_are_ordered_from_the_socket_and_apply_in_both_directions() {
    let test = TestLoop::new();
    let flip = XorLayer { bits: 1, step: 2, keeps_messages: false };
    let reverse = on_data(|conn, data| _ = conn.write(&data.iter().rev().copied().collect::<Vec<_>>()));
    let peer = test.accept_with(Options::new().layer(|| RunLengthLayer).layer(move || flip), reverse);
    let three = RunLengthLayer::run(3, b'b');
    let one = RunLengthLayer::run(1, b'd');
    assert_eq!(peer.ask([&three[..], &one].concat()), [one, three].concat());
}

#[test]
fn on_open_and_writes_are_deferred_until_the_handshake_completes() {
    let test = TestLoop::new();
    let peer = test.accept_with(packet_options(), GreetingHandler);
    peer.id().with(|conn| {
        conn.write(b"a");
        conn.write_message("");
        conn.write(b"b");
        conn.write_message("c");
    });
    assert_eq!(peer.read(), encode_packets(&[(b'H', "")]));
    let expected = encode_packets(&[(b'B', "a"), (b'T', ""), (b'B', "b"), (b'T', "c"), (b'B', "hi")]);
    assert_eq!(peer.ask(encode_packets(&[(b'H', "")])), expected);
}

#[test]
fn removed_layer_forwards_the_input_after_its_header() {
    let test = TestLoop::new();
    let peer = test.accept_with(Options::new().layer(|| HandshakeOnlyLayer), Echo);
    peer.id().write(b"early ");
    assert_eq!(peer.ask("Krest"), "Kearly rest");
    assert_eq!(peer.id().with(|conn| conn.with_layer(|_: &mut HandshakeOnlyLayer, _| ())), Some(None));
}

#[test]
fn messages_keep_boundaries_kinds_and_order_relative_to_layer_replies() {
    let test = TestLoop::new();
    let request = encode_packets(&[(b'T', "one"), (b'B', ""), (b'?', "x"), (b'B', "two"), (b'E', "")]);
    let expected = encode_packets(&[(b'T', "one"), (b'B', ""), (b'!', "x"), (b'B', "two"), (b'E', "peer")]);
    for chunk_size in [1, 7, request.len()] {
        let peer = accept_and_handshake(&test, packet_options(), EchoMessages);
        request.chunks(chunk_size).for_each(|chunk| peer.send(chunk));
        assert_eq!((peer.read(), peer.saw_eof()), (expected.clone().into(), true));
    }
}

#[test]
fn on_data_receives_message_payloads_and_never_an_empty_slice() {
    struct PairEcho;
    impl Handler for PairEcho {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            assert!(!data.is_empty());
            let (pairs, _) = data.as_chunks::<2>();
            for pair in pairs {
                conn.write(pair);
            }
            2 * pairs.len()
        }
    }
    let test = TestLoop::new();
    let request = encode_packets(&[(b'B', ""), (b'T', "abcde"), (b'B', "f")]);
    assert_eq!(
        accept_and_handshake(&test, packet_options(), PairEcho).ask(request),
        encode_packets(&[(b'B', "abcd"), (b'B', "ef")])
    );
}

#[test]
fn without_a_message_layer_write_message_works_and_missing_on_data_is_an_error() {
    let test = TestLoop::new();
    let peer = test.accept(EchoMessages);
    peer.id().with(|conn| {
        conn.write_message("a");
        conn.handle().write_message("");
        conn.handle().write_message(b"b");
    });
    assert_eq!(peer.ask("bytes"), "ab");
    assert!(get_close_message(&peer).contains("EchoMessages has no on_data"), "{peer:?}");
}

#[test]
fn pause_defers_messages_and_the_following_eof() {
    struct PausingEcho;
    impl Handler for PausingEcho {
        fn on_message(&mut self, conn: &mut Conn<'_>, message: Message<'_>) {
            conn.write_message(message);
            conn.pause_reading();
        }
    }
    let test = TestLoop::new();
    let peer = accept_and_handshake(&test, packet_options(), PausingEcho);
    peer.send(encode_packets(&[(b'T', "a"), (b'T', "b"), (b'E', "")]));
    peer.half_close();
    for expected in [(b'T', "a"), (b'T', "b"), (b'E', "peer")] {
        test.advance(HOUR);
        assert_eq!(peer.read(), encode_packets(&[expected]));
        peer.id().with(|conn| conn.resume_reading());
    }
}

#[test]
fn expanding_input_is_decoded_no_faster_than_it_is_consumed() {
    const RUN_LEN: usize = 100 * KIB;
    let test = TestLoop::new();
    let lengths = Rc::new(RefCell::new(Vec::new()));
    let recorded = lengths.clone();
    let slow = on_data(move |conn, data| {
        recorded.borrow_mut().push(data.len());
        conn.pause_reading();
    });
    let peer = test.accept_with(Options::new().max_input(MIB).layer(|| RunLengthLayer), slow);
    peer.send(RunLengthLayer::run(RUN_LEN, 0).repeat(200));
    peer.half_close();
    while peer.id().with(|conn| conn.resume_reading()).is_some() {
        test.settle();
    }
    assert_eq!(
        (lengths.borrow().iter().sum::<usize>(), get_close_message(&peer)),
        (200 * RUN_LEN, "closed by the peer".into())
    );
    assert!(lengths.borrow().iter().all(|&length| length <= 6 * RUN_LEN), "{lengths:?}");
}

#[test]
fn decode_error_closes_after_earlier_input_and_its_replies() {
    let test = TestLoop::new();
    let flip = XorLayer { bits: 0, step: 3, keeps_messages: false };
    for options in
        [packet_options(), Options::new().layer(move || flip).layer(PacketLayer::default).layer(move || flip)]
    {
        let peer = accept_and_handshake(&test, options, Echo);
        let reply = peer.ask(encode_packets(&[(b'B', "good"), (b'x', ""), (b'B', "lost")]));
        assert_eq!(
            (reply, peer.saw_eof()),
            (encode_packets(&[(b'B', "good"), (b'E', "protocol")]).into(), true)
        );
        assert_eq!(get_close_message(&peer), "protocol error: a packet of the type 'x'");
    }
}

#[test]
fn premature_eof_is_reported_as_an_error() {
    let test = TestLoop::new();
    let partial_frame = test.accept_with(Options::new().layer(|| RunLengthLayer), Echo);
    partial_frame.send([0, 0]);
    for peer in [partial_frame, accept_and_handshake(&test, packet_options(), Echo)] {
        peer.half_close();
        assert!(matches!(peer.close_reason(), Some(CloseReason::Truncated)) && peer.saw_reset(), "{peer:?}");
    }
    let partial_handshake = test.accept_with(packet_options(), GreetingHandler);
    partial_handshake.half_close();
    assert_eq!(get_close_message(&partial_handshake), "protocol error: peer sent EOF during the handshake");
}

#[test]
fn stalled_handshake_or_frame_times_out_and_a_slow_or_idle_peer_does_not() {
    let test = TestLoop::new();
    let silent = test.accept_with(packet_options(), Echo);
    let [idle, stalled, slow] = [(); 3].map(|()| accept_and_handshake(&test, packet_options(), Echo));
    let packet = encode_packets(&[(b'B', "slow")]);
    stalled.send(&packet[..3]);
    for byte in packet.chunks(1) {
        slow.send(byte);
        test.advance(29 * SECOND);
    }
    assert!(matches!(silent.close_reason(), Some(CloseReason::HandshakeTimeout)), "{silent:?}");
    assert!(matches!(stalled.close_reason(), Some(CloseReason::FrameTimeout)) && stalled.saw_reset());
    assert_eq!((slow.read(), idle.ask(&packet)), (packet.clone().into(), packet.into()));
    assert_eq!(test.handle().metrics().pending_timers, 0);
}

#[test]
fn limits_apply_to_frames_messages_and_layer_replies() {
    let test = TestLoop::new();
    let long_message = accept_and_handshake(&test, packet_options().max_input(10), EchoMessages);
    long_message.send(encode_packets(&[(b'B', "0123456789"), (b'B', "0123456789a")]));
    assert_eq!(long_message.read(), encode_packets(&[(b'B', "0123456789"), (b'E', "input_limit")]));

    let oversized_frame = accept_and_handshake(&test, packet_options().max_input(100 * KIB), Echo);
    oversized_frame.send([&b"B\xff\xff\xff\xff"[..], &[0; 101 * KIB]].concat());
    assert!(
        matches!(oversized_frame.close_reason(), Some(CloseReason::InputLimit(_))),
        "{oversized_frame:?}"
    );

    let refused = test.accept_with(Options::new().max_input(10).layer(|| RunLengthLayer), Echo);
    refused.send(RunLengthLayer::run(11, 0));
    assert!(matches!(refused.close_reason(), Some(CloseReason::FrameLimit(10))), "{refused:?}");

    let pings = PacketLayer::packet(b'?', [0; KIB]).repeat(2 * KIB);
    let [paused, unpaused] = [packet_options(), packet_options().pause_above(usize::MAX).max_output(KIB)]
        .map(|options| {
            let peer = accept_and_handshake(&test, options, Echo);
            peer.stall();
            peer.send(&pings);
            peer
        });
    assert!(paused.close_reason().is_none() && paused.unsent() > MIB, "{paused:?}");
    assert!(matches!(unpaused.close_reason(), Some(CloseReason::OutputLimit(_))), "{unpaused:?}");
}

#[test]
fn empty_messages_count_against_max_output() {
    let test = TestLoop::new();
    let peer = test.accept_with(packet_options().max_output(10 * KIB), Echo);
    peer.id().with(|conn| (0..10 * KIB).all(|_| conn.write_message("")));
    test.settle();
    assert!(matches!(peer.close_reason(), Some(CloseReason::OutputLimit(_))), "{peer:?}");
}

#[test]
fn a_layer_that_panics_or_cannot_encode_resets_its_own_connection() {
    let test = TestLoop::new().allow_panics();
    let other_client = accept_and_handshake(&test, packet_options(), Echo);
    for (request, expected) in
        [((b'P', ""), "panic"), ((b'B', "panic"), "panic"), ((b'B', "refuse"), "protocol")]
    {
        let peer = accept_and_handshake(&test, packet_options(), Echo);
        peer.stall();
        [(b'B', "ok"), request].into_iter().for_each(|packet| peer.send(encode_packets(&[packet])));
        peer.resume();
        assert_eq!(peer.read(), encode_packets(&[(b'B', "ok")]), "{request:?}");
        assert_eq!((peer.close_reason().map(CloseReason::name), peer.saw_reset()), (Some(expected), true));
    }
    assert_eq!(other_client.ask(encode_packets(&[(b'B', "ok")])), encode_packets(&[(b'B', "ok")]));
    assert_eq!((test.take_panics().len(), test.handle().metrics().queued_output), (2, 0));
}

#[test]
fn handler_panic_skips_the_layers_close_message() {
    let test = TestLoop::new().allow_panics();
    let panicking_handler = on_data(|conn, _| {
        conn.write(b"half");
        conn.close();
        panic!("injected panic");
    });
    let peer = accept_and_handshake(&test, packet_options(), panicking_handler);
    assert_eq!(
        (peer.ask(encode_packets(&[(b'B', "?")])), peer.saw_reset()),
        (encode_packets(&[(b'B', "half")]).into(), true)
    );
}

struct FailingFactory;

impl LayerFactory for FailingFactory {
    type Layer = RunLengthLayer;

    fn make(&self) -> Result<RunLengthLayer, LayerError> {
        Err("no key".into())
    }
}

#[test]
fn layer_factory_error_closes_the_connection_without_io() {
    let test = TestLoop::new();
    let added = test.accept(on_data(|conn, _| {
        assert_eq!(conn.add_layer(FailingFactory).unwrap_err().to_string(), "cannot add a layer: no key");
        conn.write(b"secret");
    }));
    for peer in [added, test.accept_with(Options::new().layer(FailingFactory), GreetingHandler)] {
        assert_eq!((peer.ask("?"), get_close_message(&peer)), ("".into(), "protocol error: no key".into()));
    }
}

#[test]
fn the_closure_of_with_layer_can_use_any_connection() {
    let test = TestLoop::new();
    let peer = accept_and_handshake(&test, packet_options(), Echo);
    let other = test.accept(Echo);
    let id = peer.id();
    let other_id = other.id();
    id.with(|conn| {
        let guard = conn.pause_guard();
        conn.with_layer(|_: &mut PacketLayer, outbound| {
            drop(guard);
            assert!(other_id.write(b"other") && id.write(b"later"));
            id.with(|conn| conn.flush());
            assert!(conn.backlog() >= 5 && !conn.is_paused());
            PacketLayer::send(b'?', b"", outbound);
        })
    });
    assert_eq!(other.read(), "other");
    assert_eq!(peer.read(), encode_packets(&[(b'?', ""), (b'B', "later")]));
}

#[test]
fn a_guard_that_is_dropped_inside_a_layer_is_released() {
    struct DropsOnEncode(Option<(ringloop::PauseGuard, ringloop::OutputGuard)>);

    impl ringloop::Layer for DropsOnEncode {
        fn decode(
            &mut self,
            data: &[u8],
            inbound: &mut ringloop::Inbound<'_>,
            _: &mut ringloop::Outbound<'_>,
        ) -> Result<usize, LayerError> {
            inbound.write(data);
            Ok(data.len())
        }

        fn encode(&mut self, data: &[u8], outbound: &mut ringloop::Outbound<'_>) -> Result<(), LayerError> {
            self.0 = None;
            outbound.write(data);
            Ok(())
        }
    }

    let test = TestLoop::new();
    let peer = test.accept_with(Options::new().layer(|| DropsOnEncode(None)), Echo);
    peer.id().with(|conn| {
        let guards = (conn.pause_guard(), conn.output_guard());
        conn.with_layer(|layer: &mut DropsOnEncode, _| layer.0 = Some(guards));
    });
    assert_eq!(peer.ask("ping"), "");
    peer.id().write(b">");
    peer.half_close();
    assert!(peer.read() == ">ping" && peer.saw_eof());
}

#[test]
fn with_layer_output_follows_earlier_writes() {
    let test = TestLoop::new();
    let peer = accept_and_handshake(&test, packet_options(), Echo);
    peer.id().with(|conn| {
        conn.write(b"first");
        conn.with_layer(|_: &mut PacketLayer, outbound| PacketLayer::send(b'?', b"", outbound));
    });
    assert_eq!(peer.read(), encode_packets(&[(b'B', "first"), (b'?', "")]));
}

#[test]
fn graceful_shutdown_serves_received_and_partially_received_messages() {
    let test = TestLoop::new();
    let [busy, pinging] = [(); 2].map(|()| accept_and_handshake(&test, packet_options(), EchoMessages));
    test.advance(SECOND);
    let request = encode_packets(&[(b'T', "a"), (b'T', "b"), (b'T', "c")]);
    let ping = encode_packets(&[(b'?', "")]);
    test.together(|| {
        busy.send(&request[..15]);
        pinging.send(&ping[..2]);
        test.shut_down();
    });
    test.advance(SECOND);
    busy.send(&request[15..]);
    pinging.send(&ping[2..]);
    test.advance(SECOND);
    assert_eq!(busy.read(), encode_packets(&[(b'T', "a"), (b'T', "b"), (b'T', "c"), (b'E', "shutdown")]));
    assert_eq!(pinging.read(), encode_packets(&[(b'!', ""), (b'E', "shutdown")]));
}

#[test]
fn a_broadcast_is_encoded_once_and_reaches_plain_subscribers_too() {
    let test = TestLoop::new();
    let broadcast = Broadcast::new();
    let plain = test.accept(Echo);
    let layered = [(); 3].map(|()| accept_and_handshake(&test, packet_options(), Echo));
    layered.iter().chain([&plain]).for_each(|peer| _ = peer.id().with(|conn| broadcast.subscribe(conn)));
    let long = "x".repeat(5 * KIB);
    for payload in ["a", "", &long] {
        broadcast.publish(payload.to_owned()).unwrap();
    }
    assert_eq!(plain.read(), format!("a{long}"));
    let mut encoded = 0;
    for peer in &layered {
        assert_eq!(peer.read(), encode_packets(&[(b'B', "a"), (b'B', ""), (b'B', &long)]));
        encoded += peer
            .id()
            .with(|conn| conn.with_layer(|layer: &mut PacketLayer, _| layer.encoded))
            .flatten()
            .unwrap();
    }
    assert_eq!(encoded, 3);
}

#[test]
fn shared_payload_is_not_copied_by_a_pass_through_layer() {
    let test = TestLoop::new();
    let payload = Bytes::from(vec![7; MIB]);
    let peer = accept_and_handshake(&test, packet_options(), Echo);
    peer.stall();
    peer.id().with(|conn| conn.write_shared(payload.clone()));
    test.settle();
    assert!(!payload.is_unique());
    peer.resume();
    assert!(peer.read() == PacketLayer::packet(b'B', &payload) && payload.is_unique());
}

#[test]
fn added_layer_gets_unconsumed_input_and_eof_but_not_earlier_writes() {
    struct UpgradingHandler(bool);
    impl Handler for UpgradingHandler {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            if std::mem::replace(&mut self.0, true) {
                return Echo.on_data(conn, data);
            }
            conn.write(b"ok");
            conn.add_layer(|| RunLengthLayer).unwrap();
            assert!(conn.is_paused());
            conn.write(b"aa");
            2
        }
    }
    let test = TestLoop::new();
    for is_buffered in [false, true] {
        let peer = test.accept(UpgradingHandler(false));
        peer.id().with(|conn| is_buffered.then(|| conn.pause_reading()));
        peer.send([&b"go"[..], &RunLengthLayer::run(3, b'a')].concat());
        peer.half_close();
        peer.id().with(|conn| conn.resume_reading());
        let reply = peer.read();
        let repeats: u8 =
            reply[2..].chunks(5).inspect(|run| assert_eq!(run[4], b'a')).map(|run| run[3]).sum();
        assert_eq!(
            (&reply[..2], repeats, get_close_message(&peer).as_str()),
            (&b"ok"[..], 5, "closed by the peer")
        );
    }
}

on_both_backends!(
    fn messages_of_every_size_round_trip_through_a_layer_stack(backend: Backend) {
        let group = build_group(backend, 1);
        for bits in [None, Some(0), Some(0x55)] {
            let flip = bits.map(|bits| XorLayer { bits, step: 10 * KIB, keeps_messages: false });
            let options = flip.into_iter().fold(Options::new(), |options, flip| options.layer(move || flip));
            let server =
                group.listen_with(ANY_PORT, options.layer(PacketLayer::default), || EchoMessages).unwrap();
            let messages = [0, 1, 5 * KIB, 40 * KIB, 3 * MIB, 2]
                .map(|length| PacketLayer::packet(b'B', random_bytes(1, length)));
            let mut stream =
                [encode_packets(&[(b'H', "")]), messages.concat(), encode_packets(&[(b'E', "peer")])]
                    .concat();
            XorLayer::apply(bits.unwrap_or(0), &mut stream);
            assert!(exchange(&connect(server.local_addr()), &stream) == stream, "{bits:?}");
        }
    }

    fn messages_from_another_thread_keep_their_boundaries(backend: Backend) {
        let group = build_group(backend, 1);
        let (listener, address) = bind_loopback_listener();
        let handle = group.next().connect_with(address, packet_options(), Echo).unwrap();
        (0..3).for_each(|_| assert!(handle.write_message("ab") && handle.write(b"c") && handle.write(b"d")));
        handle.close();
        let mut server = listener.accept().unwrap().0;
        server.write_all(&encode_packets(&[(b'H', "")])).unwrap();
        let expected = [
            encode_packets(&[(b'H', "")]),
            encode_packets(&[(b'T', "ab"), (b'B', "cd")]).repeat(3),
            encode_packets(&[(b'E', "local")]),
        ];
        assert_eq!(read_to_end(server), expected.concat());
    }
);
