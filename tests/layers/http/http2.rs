//! HTTP/2 timeouts and flow control, with default settings and a virtual clock.

use std::collections::BTreeMap;

use bytes::Buf;
use ringloop::http::Http;
use ringloop::{CloseReason, Options};

use super::scripted::*;
use super::*;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const MAX_FRAME_SIZE: usize = 16 * KIB;

#[derive(Default)]
struct Http2Stream {
    /// The client's remaining send window, in bytes.
    window: usize,
    sent: usize,
    body: Vec<u8>,
    is_complete: bool,
    is_reset: bool,
}

/// A client that respects flow control, and sends WINDOW_UPDATE only in `send_window_update`.
struct Http2Client {
    connection: ScriptedConnection,
    unparsed: Vec<u8>,
    initial_window: usize,
    /// Keyed by stream ID. Entry 0 holds the connection's window.
    streams: BTreeMap<u32, Http2Stream>,
    saw_goaway: bool,
}

impl Http2Client {
    fn new(connection: ScriptedConnection) -> Self {
        let streams = [(0, Http2Stream { window: 65_535, ..Http2Stream::default() })].into();
        let mut client =
            Self { connection, unparsed: Vec::new(), initial_window: 65_535, streams, saw_goaway: false };
        client.connection.client.send(HTTP2_PREFACE);
        client.send_frame(SETTINGS, 0, 0, &[]);
        client
    }

    fn send_frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let length = &(payload.len() as u32).to_be_bytes()[1..];
        self.connection.client.send([length, &[kind, flags], &stream.to_be_bytes(), payload].concat());
        self.receive_frames();
    }

    fn receive_frames(&mut self) {
        self.unparsed.extend(self.connection.client.read());
        while self.unparsed.len() >= 9 && self.unparsed.len() >= 9 + (&self.unparsed[..]).get_uint(3) as usize
        {
            let mut header = &self.unparsed[..9];
            let length = header.get_uint(3);
            let kind = header.get_u8();
            let flags = header.get_u8();
            let id = header.get_u32();
            let payload: Vec<_> = self.unparsed.drain(..9 + length as usize).skip(9).collect();
            let stream = self.streams.get_mut(&id).unwrap();
            stream.is_complete |= kind <= HEADERS && flags & END_STREAM != 0;
            match kind {
                DATA => stream.body.extend(payload),
                RST_STREAM => stream.is_reset = true,
                WINDOW_UPDATE => stream.window += (&payload[..]).get_u32() as usize,
                GOAWAY => self.saw_goaway = true,
                SETTINGS if flags != ACK => {
                    let window = payload.chunks(6).find_map(|setting| setting.strip_prefix(&[0, 4]));
                    self.initial_window = window.unwrap().get_u32() as usize;
                    self.send_frame(SETTINGS, ACK, 0, &[]);
                }
                _ => {}
            }
        }
    }

    fn send_headers(&mut self, method: u8, path: &str, flags: u8, headers: &[u8]) -> u32 {
        let id = 2 * self.streams.len() as u32 - 1;
        self.streams.insert(id, Http2Stream { window: self.initial_window, ..Http2Stream::default() });
        let block = [&[method, 0x86, 4, path.len() as u8], path.as_bytes(), headers].concat();
        self.send_frame(HEADERS, END_HEADERS | flags, id, &block);
        id
    }

    fn get(&mut self, path: &str) -> u32 {
        self.send_headers(0x82, path, END_STREAM, &[])
    }

    fn post(&mut self, path: &str) -> u32 {
        self.send_headers(0x83, path, 0, &[])
    }

    fn post_with_length(&mut self, path: &str, length: usize) -> u32 {
        let length = length.to_string();
        // `content-length` is entry 28 of HPACK's static table.
        self.send_headers(
            0x83,
            path,
            0,
            &[&[0x0f, 28 - 0x0f, length.len() as u8], length.as_bytes()].concat(),
        )
    }

    /// Sends the next DATA frame of a body of `total` bytes. Returns false if nothing could be sent.
    fn send_data(&mut self, id: u32, total: usize) -> bool {
        let Http2Stream { window, sent, .. } = self.streams[&id];
        let length = (total - sent).min(MAX_FRAME_SIZE).min(window).min(self.streams[&0].window);
        if length > 0 {
            [0, id].iter().for_each(|id| self.streams.get_mut(id).unwrap().window -= length);
            self.streams.get_mut(&id).unwrap().sent += length;
            self.send_frame(DATA, if sent + length == total { END_STREAM } else { 0 }, id, &vec![7; length]);
        }
        length > 0
    }

    /// Sends DATA frames round-robin until every stream is blocked or done. Returns the total bytes sent.
    fn upload_round_robin(&mut self, ids: &[u32], total: usize) -> usize {
        while ids.iter().filter(|&&id| self.send_data(id, total)).count() > 0 {}
        ids.iter().map(|id| self.streams[id].sent).sum()
    }

    fn send_window_update(&mut self, id: u32, bytes: usize) {
        self.send_frame(WINDOW_UPDATE, 0, id, &(bytes as u32).to_be_bytes());
    }

    fn advance_time(&mut self, time: Duration) {
        self.connection.test.advance(time);
        self.receive_frames();
    }
}

#[test]
fn idle_connection_closes_cleanly_with_goaway_after_75_seconds() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    let id = client.get("/");
    assert_eq!(client.streams[&id].body, b"hello");
    client.connection.assert_closes_after(75);
    client.receive_frames();
    assert!(client.saw_goaway);
    client.connection.assert_closed_cleanly();
}

#[test]
fn pending_responses_have_no_timeout() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    let ids = [client.get("/poll"), client.get("/events"), client.post("/events")];
    client.advance_time(HOUR);
    assert!(client.connection.is_open() && ids.iter().all(|id| !client.streams[id].is_reset));
}

#[test]
fn download_with_steady_progress_does_not_time_out() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    let id = client.get("/large");
    while !client.streams[&id].is_complete {
        client.advance_time(55 * SECOND);
        [0, id].into_iter().for_each(|id| client.send_window_update(id, 64 * KIB));
        assert!(client.connection.is_open());
    }
    assert_eq!(client.streams[&id].body.len(), MIB);
}

#[test]
fn a_client_that_reads_nothing_from_its_socket_is_reset_after_60_seconds() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    client.connection.client.stall();
    client.get("/large");
    client.connection.assert_closes_after(60);
    assert!(matches!(client.connection.client.close_reason(), Some(CloseReason::WriteTimeout)));
}

#[test]
fn paused_download_and_idle_upload_stay_open_and_delay_no_other_stream() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    client.send_window_update(0, 100 * MIB);
    let [paused, upload] = [client.get("/large"), client.post("/count")];
    client.advance_time(HOUR);
    let others: Vec<_> = (0..40).map(|_| client.get("/large")).collect();
    others.iter().for_each(|&id| client.send_window_update(id, MIB));
    assert!(others.iter().all(|id| client.streams[id].is_complete));
    client.send_window_update(paused, MIB);
    client.send_data(upload, KIB);
    assert!(client.streams[&paused].is_complete && client.streams[&upload].body == b"1024");
}

#[test]
fn a_body_of_known_length_that_stops_for_60_seconds_fails_only_its_request() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    let stalled = client.post_with_length("/echo", MIB);
    client.advance_time(59 * SECOND);
    client.send_data(stalled, MIB);
    client.advance_time(59 * SECOND);
    assert!(!client.streams[&stalled].is_complete);
    client.advance_time(2 * SECOND);
    assert!(String::from_utf8_lossy(&client.streams[&stalled].body).contains("body_read_timeout"));
    let next = client.get("/");
    assert_eq!(client.streams[&next].body, b"hello");
}

#[test]
fn body_read_timeout_is_suspended_while_the_service_is_not_reading() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    let id = client.post("/later");
    assert!(client.upload_round_robin(&[id], 3 * MIB) <= MIB);
    client.advance_time(HOUR + SECOND);
    client.upload_round_robin(&[id], 3 * MIB);
    assert_eq!(client.streams[&id].body, (3 * MIB).to_string().as_bytes());
}

#[test]
fn after_the_clients_fin_a_fast_request_completes_and_a_pending_one_is_reset() {
    for (path, is_answered) in [("/slow", true), ("/poll", false)] {
        let mut client = Http2Client::new(ScriptedConnection::new());
        let id = client.get(path);
        client.connection.client.half_close();
        client.advance_time(2 * SECOND + 100 * MILLISECOND);
        assert_eq!(client.streams[&id].is_complete, is_answered);
        if is_answered {
            client.connection.assert_closed_cleanly()
        } else {
            client.connection.assert_was_reset()
        }
    }
}

#[test]
fn a_body_that_fails_or_panics_resets_its_own_stream() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    let ids = [client.get("/fails"), client.get("/panics")];
    client.advance_time(SECOND);
    assert!(ids.iter().all(|id| client.streams[id].is_reset && !client.streams[id].is_complete));
    let id = client.get("/");
    assert!(client.streams[&id].is_complete);
}

#[test]
fn large_responses_do_not_block_a_small_one() {
    let router = build_scripted_router().route("/huge", get(async || vec![7; 20 * MIB]));
    let mut client = Http2Client::new(ScriptedConnection::with(Options::new(), Http::new(), router));
    client.send_window_update(0, MIB);
    let [_, _, small] = ["/huge", "/huge", "/"].map(|path| client.get(path));
    assert!(client.streams[&small].is_complete);
}

#[test]
fn concurrent_large_uploads_all_complete() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    let ids: Vec<_> = (0..30).map(|_| client.post("/count")).collect();
    assert_eq!(client.upload_round_robin(&ids, 2 * MIB), 60 * MIB);
    assert!(ids.iter().all(|id| client.streams[id].body == (2 * MIB).to_string().as_bytes()));
}

#[test]
fn configured_initial_window_is_advertised_unchanged() {
    let http = Http::new().configure(|hyper| _ = hyper.http2().initial_stream_window_size(3 << 20));
    assert_eq!(
        Http2Client::new(ScriptedConnection::with(Options::new(), http, build_scripted_router()))
            .initial_window,
        3 << 20
    );
}

#[test]
fn shutdown_completes_an_upload_and_does_not_wait_for_a_reply_to_goaway() {
    let mut client = Http2Client::new(ScriptedConnection::new());
    let id = client.post("/count");
    client.connection.test.shut_down();
    client.advance_time(2 * SECOND);
    client.upload_round_robin(&[id], 100 * KIB);
    client.advance_time(SECOND);
    assert!(client.saw_goaway && client.streams[&id].is_complete && client.connection.client.saw_eof());
}
