//! Framing does not depend on how the stream is split, and an invalid frame closes only its own connection.

mod model;

use std::io::Write;
use std::sync::mpsc::{Sender, channel};

use crate::support::*;
use model::{FORMATS, ModelFormat, assert_matches_model};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use ringloop::testing::TestLoop;
use ringloop::{CloseReason, Conn, Error, ErrorKind, Framing, Handler, Options};

const LINES: Framing = Framing::lines(8);

/// Calls a closure with each frame.
struct FrameCallback<F>(Framing, F);

impl<F: FnMut(&mut Conn<'_>, &[u8]) + 'static> Handler for FrameCallback<F> {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let mut frames = self.0.frames(data);
        while let Some(frame) = frames.next(conn) {
            self.1(conn, frame);
        }
        frames.consumed()
    }
}

fn on_frame(framing: Framing, action: impl FnMut(&mut Conn<'_>, &[u8]) + 'static) -> impl Handler {
    FrameCallback(framing, action)
}

fn write_bracketed(conn: &mut Conn<'_>, frame: &[u8]) {
    conn.write(&[b"[", frame, b"]"].concat());
}

/// Echoes each frame, and reports the close reason.
struct FrameEcho(Framing, Sender<CloseReason>);

impl Handler for FrameEcho {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let framing = self.0;
        on_frame(framing, move |conn, frame| framing.write(conn, frame).unwrap()).on_data(conn, data)
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        self.1.send(reason).ok();
    }
}

fn encode_frame(test: &TestLoop, framing: Framing, frame: &[u8]) -> Result<Vec<u8>, Error> {
    let peer = test.accept(Echo);
    let result = peer.with_handler(|_: &mut Echo, conn| framing.write(conn, frame));
    let bytes = peer.read().to_vec();
    assert!(result.is_ok() || bytes.is_empty(), "part of a refused frame was written");
    result.map(|()| bytes)
}

/// Uses a small alphabet, so that delimiters and valid lengths are frequent.
fn stream_strategy(max_len: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(select(&b"\0\0\0\x01\x02\r\n\na"[..]), 0..=max_len)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_split_of_a_short_stream_gives_the_same_frames(
        format in select(&FORMATS[..]), max in 1..4usize, stream in stream_strategy(7),
    ) {
        let test = TestLoop::new();
        for split_mask in 0..1u32 << stream.len().saturating_sub(1) {
            let mut is_split = (0..).map(|position| split_mask >> position & 1 == 1);
            let chunks: Vec<_> = stream.split_inclusive(|_| is_split.next() == Some(true)).collect();
            assert_matches_model(&test, format, max, &chunks);
        }
    }

    #[test]
    fn random_splits_of_a_long_stream_give_the_same_frames(
        format in select(&FORMATS[..]), max in 1..600usize, chunks in vec(stream_strategy(20), 0..40),
    ) {
        assert_matches_model(&TestLoop::new(), format, max, &chunks.iter().map(Vec::as_slice).collect::<Vec<_>>());
    }

    #[test]
    fn written_frame_round_trips(format in select(&FORMATS[..]), max in 1..6usize, frame in stream_strategy(6)) {
        if let Ok(bytes) = encode_frame(&TestLoop::new(), format.to_framing(max), &frame) {
            assert_eq!(format.parse_items(max, &bytes), [model::ParsedItem::Frame(frame), model::ParsedItem::Remainder(Vec::new())]);
        }
    }
}

#[test]
fn lines_end_in_lf_or_crlf_and_max_frame_excludes_the_terminator() {
    let test = TestLoop::new();
    let peer = test.accept(on_frame(LINES, write_bracketed));
    assert_eq!(peer.ask("unix\ndos\r\n\n\r\na\rb\n12345678\r"), "[unix][dos][][][a\rb]");
    assert_eq!(peer.ask("\n12345678\n123456789"), "[12345678][12345678]");
    assert!(matches!(peer.close_reason(), Some(CloseReason::FrameLimit(8))));
}

#[test]
fn length_prefix_supports_offset_adjustment_and_varint() {
    struct LowercaseHeader(Framing);
    impl Handler for LowercaseHeader {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            let mut frames = self.0.frames(data);
            while let Some(frame) = frames.next(conn) {
                assert!(self.0.write(conn, frame).unwrap_err().to_string().contains("the offset is 1"));
                self.0.write_with_header(conn, &frames.header().to_ascii_lowercase(), frame).unwrap();
            }
            frames.consumed()
        }
    }
    let test = TestLoop::new();
    let postgres = test.accept(LowercaseHeader(Framing::length_prefixed(4, 100).offset(1).adjustment(-4)));
    assert_eq!(postgres.ask(b"Q\0\0\0\x06hiS\0\0\0\x04X\0\0\0\x03"), "q\0\0\0\x06his\0\0\0\x04");
    assert!(postgres.close_reason().unwrap().to_string().contains("length prefix is less than"));

    let mqtt = test.accept(LowercaseHeader(Framing::varint_prefixed(20_000).offset(1)));
    for (prefix, length) in [(&b"\0"[..], 0), (b"\x7f", 127), (b"\x80\x01", 128), (b"\x80\x80\x01", 16_384)] {
        let packet = [b"0", prefix, &vec![0xff; length]].concat();
        assert_eq!(mqtt.ask(&packet), packet);
    }
    mqtt.send([0x80; 11]);
    assert!(mqtt.close_reason().unwrap().to_string().contains("varint of more than 10 bytes"));
}

#[test]
fn frames_are_written_with_their_delimiter_or_prefix() {
    let test = TestLoop::new();
    for (framing, expected) in [
        (LINES, &b"hi\n"[..]),
        (LINES.crlf(), b"hi\r\n"),
        (Framing::delimited(b"--", 2), b"hi--"),
        (Framing::fixed(2), b"hi"),
        (Framing::length_prefixed(4, 2), b"\0\0\0\x02hi"),
        (Framing::length_prefixed(3, 2).little_endian(), b"\x02\0\0hi"),
    ] {
        assert_eq!(encode_frame(&test, framing, b"hi").unwrap(), expected);
    }
}

#[test]
fn write_rejects_a_frame_that_would_not_round_trip() {
    let test = TestLoop::new();
    for (framing, frame, cause) in [
        (LINES, &b"123456789"[..], "maximum frame size is 8"),
        (LINES, b"two\nline", "line ending"),
        (LINES, b"cr\r", "line ending"),
        (Framing::delimited(b"--", 8), b"dash-", "delimiter \"--\""),
        (Framing::fixed(4), b"abc", "fixed frame size is 4"),
        (Framing::length_prefixed(1, 1000), &[0; 256], "maximum frame size is 255"),
    ] {
        let error = encode_frame(&test, framing, frame).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
    let peer = test.accept(Echo);
    assert!(
        peer.with_handler(|_: &mut Echo, conn| conn.shutdown_write() && LINES.write(conn, b"late").is_err())
    );
}

#[test]
fn frames_stop_at_a_pause_or_a_close() {
    let test = TestLoop::new();
    let peer = test.accept(on_frame(LINES, |conn, line| match line {
        b"pause" => conn.pause_reading(),
        b"quit" => conn.close(),
        _ => write_bracketed(conn, line),
    }));
    assert_eq!(peer.ask("a\npause\nb\nquit\npause\nfar too long\n"), "[a]");
    peer.id().with(|conn| conn.resume_reading());
    assert_eq!(peer.read(), "[b]");
    assert!(matches!(peer.close_reason(), Some(CloseReason::Local)));
}

#[test]
fn small_requests_for_large_replies_stop_at_the_high_water_mark() {
    let test = TestLoop::new();
    let peer = test.accept(on_frame(LINES, |conn, _| _ = conn.write(&[0; 1000])));
    peer.stall();
    peer.send("\n".repeat(1000));
    assert_eq!(peer.id().with(|conn| conn.backlog()), Some(66_000));
    peer.resume();
    assert_eq!(peer.read().len(), 1_000_000);
}

#[test]
fn unconsumed_lines_are_redelivered_in_the_next_call() {
    /// Consumes nothing until it has a block of lines that ends with an empty line.
    struct LineBlockHandler;

    impl Handler for LineBlockHandler {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            let mut frames = LINES.frames(data);
            let mut lines = Vec::new();
            while let Some(line) = frames.next(conn) {
                if line.is_empty() {
                    write_bracketed(conn, &lines.join(&b','));
                    return frames.consumed();
                }
                lines.push(line);
            }
            0
        }
    }

    let test = TestLoop::new();
    let peer = test.accept(LineBlockHandler);
    peer.send("a\nlong");
    assert_eq!(peer.ask("er\n\n"), "[a,longer]");
}

#[test]
fn switch_to_parses_a_fixed_length_body_after_a_header_line() {
    struct SizedBodyHandler(Framing);

    impl Handler for SizedBodyHandler {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            let mut frames = self.0.frames(data);
            while let Some(frame) = frames.next(conn) {
                if self.0 == LINES {
                    self.0 = Framing::fixed(str::from_utf8(frame).unwrap().parse().unwrap());
                } else {
                    write_bracketed(conn, frame);
                    self.0 = LINES;
                }
                frames.switch_to(self.0);
            }
            frames.consumed()
        }
    }

    let test = TestLoop::new();
    let stream = "3\na\nb12\n0123456789\n\n1\nz";
    for (first, second) in (0..stream.len()).map(|index| stream.split_at(index)) {
        let peer = test.accept(SizedBodyHandler(LINES));
        peer.send(first);
        assert_eq!(peer.ask(second), "[a\nb][0123456789\n\n][z]");
    }
}

#[test]
fn frame_larger_than_max_input_closes_with_input_limit() {
    let test = TestLoop::new();
    let peer = test.accept_with(
        Options::new().max_input(100),
        on_frame(Framing::length_prefixed(1, 255), write_bracketed),
    );
    peer.send([200]);
    assert!(matches!(peer.close_reason(), Some(CloseReason::InputLimit(100))));
}

on_both_backends!(
    fn every_format_round_trips_for_any_split_between_reads(backend: Backend) {
        let group = build_group(backend, 1);
        let test = TestLoop::new();
        let mut rng = fastrand::Rng::with_seed(1);
        for format in FORMATS.into_iter().filter(|format| !matches!(format, ModelFormat::Adjusted(..))) {
            let framing = format.to_framing(200);
            let server = group.listen(ANY_PORT, move || FrameEcho(framing, channel().0)).unwrap();
            let lengths = [0, 200, 1, 77, 200]
                .map(|length| if matches!(format, ModelFormat::Fixed) { 200 } else { length });
            let frames =
                lengths.map(|length| encode_frame(&test, framing, &vec![rng.u8(b'a'..); length]).unwrap());
            let stream = frames.concat();
            let mut client = connect(server.local_addr());
            let mut received = group.metrics().bytes_received;
            for chunk in stream.split_inclusive(|_| rng.u8(..16) == 0) {
                client.write_all(chunk).unwrap();
                received += chunk.len() as u64;
                wait_until("the piece has been read", || group.metrics().bytes_received == received);
            }
            assert_eq!(exchange(&client, b""), stream, "{format:?}");
        }
    }

    fn frames_larger_than_a_read_are_reassembled(backend: Backend) {
        let group = build_group(backend, 1);
        let body = vec![b'x'; 4 << 20];
        for (framing, prefix, terminator) in [
            (Framing::lines(body.len()), &b""[..], &b"\n"[..]),
            (Framing::length_prefixed(4, body.len()), b"\0\x40\0\0", b""),
        ] {
            let server = group.listen(ANY_PORT, move || FrameEcho(framing, channel().0)).unwrap();
            let stream = [prefix, &body, terminator].concat().repeat(2);
            assert!(exchange(&connect(server.local_addr()), &stream) == stream);
        }
    }

    fn an_oversized_frame_closes_its_connection_before_it_has_arrived(backend: Backend) {
        let group = build_group(backend, 1);
        for (framing, valid_frame, oversized_prefix) in [
            (LINES, &b"good\n"[..], &b"123456789"[..]),
            (Framing::delimited(b"--", 8), b"good--", b"1234567890"),
            (Framing::length_prefixed(8, 8), b"\0\0\0\0\0\0\0\x04good", &[0xff; 8]),
        ] {
            let (closes, closed) = channel();
            let server = group.listen(ANY_PORT, move || FrameEcho(framing, closes.clone())).unwrap();
            let mut other_client = connect(server.local_addr());
            let mut oversized_client = connect(server.local_addr());
            other_client.write_all(&valid_frame[..2]).unwrap();
            oversized_client.write_all(&[valid_frame, oversized_prefix].concat()).unwrap();
            assert_eq!(read_to_end(&oversized_client), valid_frame);
            assert_eq!(receive_event(&closed).to_string(), "frame exceeded the maximum frame size (8 bytes)");
            assert_eq!(exchange(&other_client, &valid_frame[2..]), valid_frame);
        }
    }
);
