//! Frames and messages on an open WebSocket.

use std::time::Duration;

use ringloop::testing::for_each_seed;
use ringloop::websocket::WebSocket;
use ringloop::{Broadcast, CloseReason, Framing, Idle, IdleKind, local};

use super::*;
use crate::support::{Echo, KIB, MIB, allocations, on_data, random_bytes, run_in_child};

/// Mostly valid messages in fragments, with control frames between them.
fn generate_stream(side: TestedSide, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut stream = Vec::new();
    for _ in 0..rng.usize(..6) {
        let text: String = (0..rng.usize(..80)).map(|_| rng.choice(['a', 'é', '€', '🦀']).unwrap()).collect();
        let mut opcode = rng.u8(TEXT..=BINARY);
        let mut rest = text.as_bytes();
        while rng.bool() {
            stream.extend(side.encode_frame(opcode, rest.split_off(..rng.usize(..=rest.len())).unwrap()));
            opcode = CONTINUATION;
            if rng.bool() {
                stream.extend(side.encode_frame(FINAL | rng.u8(PING..=PONG), vec![7; rng.usize(..=125)]));
            }
        }
        stream.extend(side.encode_frame(FINAL | opcode, rest));
    }
    stream.extend(side.encode_frame(FINAL | CLOSE, encode_close_payload(rng.u16(990..1020), "é")));
    if rng.bool() {
        let index = rng.usize(..stream.len());
        stream[index] ^= 1 << rng.u8(..8);
    }
    stream
}

#[test]
fn random_streams_under_random_splits_match_the_model() {
    for_each_seed(500, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let side = rng.choice(SIDES).unwrap();
        let stream = generate_stream(side, &mut rng);
        let size = rng.choice([1, 3, 50, 5000]).unwrap();
        let chunks: Vec<_> = stream.chunks(size).collect();
        assert_matches_model(&TestLoop::new().scrambled(seed), side, rng.usize(100..400), &chunks);
    });
}

#[test]
fn a_message_of_any_size_stays_one_frame_with_the_shortest_header() {
    let test = TestLoop::new();
    for (size, header) in [(0, 2), (125, 2), (126, 4), (65_535, 4), (65_536, 10), (2 * MIB, 10)] {
        let payload = random_bytes(1, size);
        for (side, key) in [(TestedSide::Server, 0), (TestedSide::Client, 4)] {
            let echo = side
                .open(&test, Options::new(), MessageEcho)
                .ask(side.encode_frame(FINAL | BINARY, &payload));
            assert_eq!(echo.len(), header + key + size);
            assert!(parse_frames(&echo) == [(BINARY, payload.clone())]);
        }
    }
}

#[test]
fn client_masks_each_frame_with_a_new_key() {
    let test = TestLoop::new();
    let server = TestedSide::Client.open(&test, Options::new(), MessageEcho);
    let mut echoes: Vec<_> =
        (0..4).map(|_| server.ask(TestedSide::Client.encode_frame(FINAL | TEXT, "same"))).collect();
    echoes.dedup();
    assert_eq!(echoes.len(), 4);
}

#[test]
fn a_bad_frame_closes_with_its_code_and_an_error_that_names_the_cause() {
    let first_fragment = TestedSide::Server.encode_frame(TEXT, "a");
    let cases = [
        (encode_final_frame(0x40 | TEXT, ""), 1002, "reserved bit"),
        (encode_final_frame(3, ""), 1002, "unknown opcode 3"),
        (TestedSide::Server.encode_frame(PING, ""), 1002, "is fragmented"),
        (encode_final_frame(PING, [0; 126])[..2].to_vec(), 1002, "longer than 125"),
        (TestedSide::Client.encode_frame(FINAL | TEXT, ""), 1002, "not masked"),
        (encode_final_frame(CONTINUATION, ""), 1002, "no message in progress"),
        (
            [&first_fragment[..], &encode_final_frame(TEXT, "")].concat(),
            1002,
            "before the previous one's final frame",
        ),
        (encode_final_frame(TEXT, b"\xff and more to come")[..7].to_vec(), 1007, "not UTF-8"),
        ([&first_fragment[..], &encode_final_frame(CONTINUATION, b"\xe2\x82")].concat(), 1007, "not UTF-8"),
        (encode_final_frame(CLOSE, [3]), 1002, "1-byte payload"),
        (encode_final_frame(CLOSE, encode_close_payload(1005, "")), 1002, "invalid code 1005"),
        (encode_final_frame(CLOSE, b"\x03\xe8\xff"), 1007, "not UTF-8"),
        ([&[FINAL | BINARY][..], &[0xff; 13]].concat(), 1009, "16777216 bytes"),
    ];
    let test = TestLoop::new();
    for (invalid_frame, code, cause) in cases {
        let client = open_server(&test, Echo);
        let replies = parse_frames(&client.ask([encode_final_frame(BINARY, "good"), invalid_frame].concat()));
        let [valid_reply, (CLOSE, payload)] = &replies[..] else { panic!("{cause}: {replies:?}") };
        assert_eq!(
            (valid_reply, &payload[..2]),
            (&(BINARY, b"good".to_vec()), &encode_close_payload(code, "")[..])
        );
        assert!(String::from_utf8_lossy(payload).contains(cause));
        assert!(
            client.saw_eof() && get_close_message(&client).contains(cause),
            "{}",
            get_close_message(&client)
        );
    }
}

#[test]
fn max_input_counts_all_fragments_and_is_checked_at_the_frame_header() {
    let test = TestLoop::new();
    let client = TestedSide::Server.open(&test, Options::new().max_input(100), MessageEcho);
    let first = TestedSide::Server.encode_frame(BINARY, [0; 60]);
    assert_eq!(client.ask([&first[..], &encode_final_frame(CONTINUATION, [0; 40])].concat()).len(), 102);
    let replies =
        parse_frames(&client.ask([&first[..], &encode_final_frame(CONTINUATION, [0; 41])[..6]].concat()));
    assert!(replies[0].1.starts_with(&encode_close_payload(1009, "")));
    assert!(matches!(client.close_reason(), Some(CloseReason::FrameLimit(100))));
}

#[test]
fn partial_frame_or_message_times_out_and_an_idle_connection_does_not() {
    let test = TestLoop::new();
    let complete = encode_final_frame(BINARY, "whole");
    for (input, is_stalled) in [
        (&complete[..], false),
        (&complete[..1], true),
        (&complete[..8], true),
        (&TestedSide::Server.encode_frame(TEXT, ""), true),
    ] {
        let client = open_server(&test, MessageEcho);
        client.send(input);
        test.advance(Duration::from_secs(61));
        assert_eq!(matches!(client.close_reason(), Some(CloseReason::FrameTimeout)), is_stalled, "{input:?}");
    }
}

#[test]
fn on_data_receives_a_byte_stream_regardless_of_message_boundaries() {
    struct UppercaseLines;

    impl Handler for UppercaseLines {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            let mut lines = Framing::lines(100).frames(data);
            while let Some(line) = lines.next(conn) {
                Framing::lines(100).write(conn, &line.to_ascii_uppercase()).unwrap();
            }
            lines.consumed()
        }
    }

    let test = TestLoop::new();
    let client = open_server(&test, UppercaseLines);
    let input = [
        encode_final_frame(TEXT, "on"),
        encode_final_frame(BINARY, ""),
        encode_final_frame(BINARY, "e\ntw"),
        encode_final_frame(TEXT, "o\nthree\n"),
    ];
    let expected = [(BINARY, b"ONE\n".to_vec()), (BINARY, b"TWO\nTHREE\n".to_vec())];
    assert_eq!(parse_frames(&client.ask(input.concat())), expected);
}

#[test]
fn text_option_sends_valid_utf8_writes_as_text() {
    let test = TestLoop::new();
    let client = test.accept_with(Options::new().layer(WebSocket::server().text()), Echo);
    client.ask(REQUEST);
    let long = "€".repeat(MIB / 2);
    for (payload, opcode) in [(long.as_bytes(), TEXT), (b"caf\xc3", BINARY), (b"ok", TEXT)] {
        assert!(
            parse_frames(&client.ask(encode_final_frame(BINARY, payload))) == [(opcode, payload.to_vec())]
        );
    }
}

#[test]
fn broadcast_is_encoded_for_each_subscriber_type() {
    let test = TestLoop::new();
    let broadcast = Broadcast::new();
    let new_subscriber = || {
        let broadcast = broadcast.clone();
        on_open(move |conn| assert!(broadcast.subscribe(conn)))
    };
    let plain = test.accept(new_subscriber());
    let text = test.accept_with(Options::new().layer(WebSocket::server().text()), new_subscriber());
    text.ask(REQUEST);
    let binary = [TestedSide::Server, TestedSide::Server, TestedSide::Client]
        .map(|side| side.open(&test, Options::new(), new_subscriber()));
    let payloads = ["one".to_owned(), "two".into(), "x".repeat(100 * KIB), String::new(), "five".into()];
    test.together(|| payloads.iter().for_each(|payload| drop(broadcast.publish(payload.clone()))));
    let messages = |opcode| payloads.clone().map(|payload| (opcode, payload.into_bytes()));
    assert!(plain.read() == payloads.concat());
    assert!(parse_frames(&text.read()) == messages(TEXT));
    assert!(binary.iter().all(|subscriber| parse_frames(&subscriber.read()) == messages(BINARY)));
}

#[test]
fn large_message_buffer_is_reused_and_freed_when_idle() {
    run_in_child(|| {
        let test = TestLoop::new();
        let client = open_server(&test, on_data(|_, data| assert_eq!(data.len(), MIB)));
        let message = encode_final_frame(BINARY, vec![1; MIB]);
        let send = || message.chunks(64 * KIB).for_each(|chunk| client.send(chunk));
        let before = allocations::live_bytes();
        send();
        let retained_bytes = allocations::live_bytes() - before;
        (0..3).for_each(|_| send());
        assert!(
            retained_bytes > MIB as isize
                && allocations::live_bytes() - before < retained_bytes + MIB as isize,
            "{retained_bytes}"
        );
        test.advance(Duration::from_secs(3));
        assert!(allocations::live_bytes() - before < MIB as isize);
    });
}

#[test]
fn pings_from_a_peer_that_does_not_read_take_bounded_memory() {
    let test = TestLoop::new();
    let client = open_server(&test, MessageEcho);
    client.stall();
    let pings = encode_final_frame(PING, [1; 125]).repeat(1000);
    (0..40).for_each(|_| client.send(&pings));
    let queued_bytes = client.id().with(|conn| conn.backlog()).unwrap();
    assert!(queued_bytes < 2 * MIB && client.unsent() > 0, "{queued_bytes}");
    client.resume();
    assert_eq!(client.read().len(), 40_000 * 127);
}

#[test]
fn a_pong_keeps_an_idle_connection_alive() {
    struct IdlePinger;

    impl Handler for IdlePinger {
        fn on_idle(&mut self, conn: &mut Conn<'_>, idle: Idle) {
            if idle.first {
                assert!(conn.websocket_ping());
            } else {
                conn.abort();
            }
        }
    }

    let test = TestLoop::new();
    let period = Duration::from_secs(20);
    let client = TestedSide::Server.open(&test, Options::new().idle(IdleKind::Read, period), IdlePinger);
    for _ in 0..3 {
        test.advance(period);
        assert_eq!(parse_frames(&client.read()), [(PING, Vec::new())]);
        client.send(encode_final_frame(PONG, ""));
    }
    test.advance(2 * period);
    assert!(client.saw_reset());
}

#[test]
fn client_and_server_exchange_messages_for_any_split() {
    for_each_seed(50, |seed| {
        let test = TestLoop::new().scrambled(seed);
        let (echoes, echoed) = std::sync::mpsc::channel();
        let client = on_data(move |_, data| echoes.send(data.to_vec()).unwrap());
        let id = local::connect_with(
            "example.com:80",
            Options::new().layer(TestedSide::Client.websocket()),
            client,
        );
        let id = id.unwrap();
        let messages = [1, 200, 70_000].map(|size| random_bytes(seed, size));
        messages
            .iter()
            .for_each(|message| assert_eq!(id.with(|conn| conn.write_message(message)), Some(true)));
        let server = test.accept_with(Options::new().layer(WebSocket::server()), MessageEcho);
        test.dialled("example.com:80").join(&server);
        assert!(echoed.try_iter().eq(messages));
        id.with(|conn| conn.close());
        test.settle();
        assert!(matches!(server.close_reason(), Some(CloseReason::Peer)));
    });
}

#[test]
fn layer_size_is_at_most_96_bytes() {
    assert!(size_of::<ringloop::websocket::WebSocketLayer>() <= 96);
}
