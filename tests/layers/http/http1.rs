//! HTTP/1 timeouts and connection closing, with default settings and a virtual clock.

use ringloop::asynchronous::{AsyncReadExt, spawn_local};
use ringloop::http::{Http, hyper};
use ringloop::{CloseReason, IdleKind, Options};

use super::scripted::*;
use super::*;

const SIZED_POST: &str = "POST /count HTTP/1.1\r\nContent-Length: 6\r\n\r\na\r\n\r\nb";
const CHUNKED_POST: &str = "POST /count HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n5;x=1\r\n0\r\n\r\n\r\n1\r\nb\r\n0\r\nA: b\r\n\r\n";

fn format_get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\n\r\n")
}

#[test]
fn single_response_is_sent_before_its_task_ends_and_pipelined_ones_share_a_send() {
    /// A body that reports the `sends` metric when hyper drops it, after writing it.
    struct SendCountProbe(std::sync::mpsc::Sender<u64>);

    impl AsRef<[u8]> for SendCountProbe {
        fn as_ref(&self) -> &[u8] {
            b"hello"
        }
    }

    impl Drop for SendCountProbe {
        fn drop(&mut self) {
            self.0.send(ringloop::local::event_loop().unwrap().metrics().sends).unwrap();
        }
    }

    let (sender, sends) = channel();
    let router = Router::new().route("/", get(async || Bytes::from_owner(SendCountProbe(sender))));
    let connection = ScriptedConnection::with(Options::new(), Http::new(), router);
    assert!(connection.ask(GET).ends_with("hello"));
    assert_eq!(connection.ask(GET.repeat(3)).matches("hello").count(), 3);
    assert_eq!(sends.try_iter().collect::<Vec<_>>(), [1, 1, 1, 1]);
}

#[test]
fn idle_connection_closes_cleanly_after_75_seconds() {
    for request in [&format_get("/"), SIZED_POST, CHUNKED_POST, &format!("{SIZED_POST}\r\n")] {
        for chunk_size in [1, 7, 1000] {
            let connection = ScriptedConnection::new();
            let replies: String =
                request.as_bytes().chunks(chunk_size).map(|chunk| connection.ask(chunk)).collect();
            assert!(replies.ends_with("\r\n\r\n6") || replies.ends_with("hello"), "{replies}");
            connection.assert_closes_after(75);
            connection.assert_closed_cleanly();
        }
    }
}

#[test]
fn header_read_timeout_is_30_seconds_for_pipelined_requests_too() {
    for previous_request in ["", &format_get("/"), SIZED_POST, CHUNKED_POST] {
        let connection = ScriptedConnection::new();
        connection.ask(format!("{previous_request}GET / HTTP/1.1\r\n"));
        connection.test.advance(20 * SECOND);
        connection.ask("Slow: 1\r\n");
        connection.assert_closes_after(10);
        assert!(connection.client.saw_eof());
        assert_eq!(connection.serve_result.take().unwrap().unwrap_err().kind(), std::io::ErrorKind::TimedOut);
    }
}

#[test]
fn header_read_timeout_excludes_preceding_idle_time() {
    let connection = ScriptedConnection::new();
    connection.ask(GET);
    connection.test.advance(70 * SECOND);
    connection.ask(&GET[..5]);
    connection.test.advance(29 * SECOND);
    assert!(connection.ask(&GET[5..]).ends_with("hello"));
}

#[test]
fn body_read_times_out_after_60_seconds_without_progress() {
    let connection = ScriptedConnection::new();
    connection.ask("POST /echo HTTP/1.1\r\nContent-Length: 100\r\n\r\n");
    for _ in 0..5 {
        connection.test.advance(59 * SECOND);
        connection.ask("x");
    }
    connection.assert_closes_after(60);
    assert!(connection.client.read().starts_with(b"HTTP/1.1 400") && connection.client.saw_eof());
}

#[test]
fn body_read_timeout_is_suspended_while_the_service_is_not_reading() {
    let connection = ScriptedConnection::new();
    connection.ask("POST /later HTTP/1.1\r\nContent-Length: 4\r\n\r\nab");
    connection.test.advance(HOUR + 30 * SECOND);
    assert!(connection.ask("cd").ends_with("\r\n\r\n4"));
}

#[test]
fn pending_responses_have_no_timeout_and_no_timer() {
    let unsent_body = "POST /events HTTP/1.1\r\nContent-Length: 4\r\n\r\n";
    for request in [&format_get("/poll"), &format_get("/events"), unsent_body] {
        let connection = ScriptedConnection::new();
        connection.ask(request);
        connection.test.advance(HOUR);
        assert!(connection.is_open(), "{request}");
        assert_eq!(connection.test.handle().metrics().pending_timers, 0);
    }
}

#[test]
fn upgraded_connection_has_no_timeout() {
    let upgrade = async |request: axum::extract::Request| {
        let drain = async {
            let mut upgraded = hyper_util::rt::TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            assert_eq!(upgraded.read_u8().await.unwrap(), b'!');
        };
        spawn_local(drain).unwrap();
        hyper::StatusCode::SWITCHING_PROTOCOLS
    };
    let connection =
        ScriptedConnection::with(Options::new(), Http::new(), Router::new().route("/", get(upgrade)));
    assert!(connection.ask("GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n").contains(" 101 "));
    connection.test.advance(HOUR);
    assert!(!connection.client.saw_eof() && !connection.client.saw_reset());
    connection.client.send("!");
    assert!(connection.client.saw_eof() && connection.test.take_panics().is_empty());
}

#[test]
fn send_times_out_after_60_seconds_without_progress() {
    let connection = ScriptedConnection::new();
    connection.client.stall();
    connection.client.send([format_get("/large"), format_get("/").repeat(10_000)].concat());
    for _ in 0..5 {
        connection.test.advance(55 * SECOND);
        connection.client.allow(100);
    }
    connection.assert_closes_after(60);
    connection.assert_was_reset();
    assert!(matches!(connection.client.close_reason(), Some(CloseReason::WriteTimeout)));
}

#[test]
fn idle_timeout_does_not_apply_while_a_response_is_queued() {
    let connection = ScriptedConnection::new();
    connection.client.stall();
    connection.client.send(GET);
    for _ in 0..5 {
        connection.test.advance(50 * SECOND);
        connection.client.allow(10);
    }
    connection.client.resume();
    assert!(connection.is_open() && connection.client.read().ends_with(b"hello"));
    connection.test.advance(75 * SECOND);
    connection.assert_closed_cleanly();
}

#[test]
fn request_without_output_is_reset_2_seconds_after_the_clients_fin() {
    for requests in [format_get("/poll"), format_get("/events"), format_get("/poll").repeat(2)] {
        let connection = ScriptedConnection::new();
        connection.ask(requests);
        connection.client.half_close();
        connection.assert_closes_after(2);
        connection.assert_was_reset();
    }
}

#[test]
fn slow_download_continues_after_the_clients_fin() {
    let connection = ScriptedConnection::new();
    connection.client.stall();
    connection.client.send(format_get("/large"));
    connection.client.half_close();
    connection.test.advance(20 * SECOND);
    connection.client.resume();
    assert!(connection.client.read().len() > MIB);
    connection.assert_closed_cleanly();
}

#[test]
fn a_body_that_fails_or_panics_ends_in_a_reset_even_without_a_length() {
    for path in ["/fails", "/panics"] {
        let connection = ScriptedConnection::new();
        assert!(connection.ask(format!("GET {path} HTTP/1.0\r\n\r\n")).ends_with("event"));
        connection.test.advance(SECOND);
        connection.assert_was_reset();
    }
}

#[test]
fn cancelling_serve_resets_only_a_connection_with_a_request_in_progress() {
    for (path, is_reset) in [("/", false), ("/events", true)] {
        let test = ringloop::testing::TestLoop::new();
        let serve = async {
            let stream = ringloop::asynchronous::Stream::connect("client:1").await.unwrap();
            ringloop::asynchronous::timeout(SECOND, Http::new().serve(stream, build_scripted_router()))
                .await
                .unwrap_err();
        };
        spawn_local(serve).unwrap();
        test.settle();
        let client = test.dialled("client:1");
        client.accept();
        client.send(format_get(path));
        test.advance(SECOND + 500 * MILLISECOND);
        assert_eq!((client.saw_reset(), client.saw_eof()), (is_reset, !is_reset));
    }
}

#[test]
fn serve_returns_only_after_the_last_response_is_flushed() {
    let connection = ScriptedConnection::new();
    connection.client.stall();
    connection.client.send("GET / HTTP/1.0\r\n\r\n");
    assert!(connection.is_open());
    connection.client.resume();
    connection.assert_closed_cleanly();
}

#[test]
fn each_timeout_is_configurable() {
    let timeout = 8 * SECOND;
    let cases = [
        (Http::new().header_read_timeout(timeout), "GET"),
        (Http::new().idle_timeout(timeout).header_read_timeout(SECOND), "GET / HTTP/1.1\r\n\r\n"),
        (Http::new().body_read_timeout(timeout), "POST /echo HTTP/1.1\r\nContent-Length: 1\r\n\r\n"),
    ];
    for (http, request) in cases {
        let connection = ScriptedConnection::with(Options::new(), http, build_scripted_router());
        connection.ask(request);
        connection.assert_closes_after(8);
    }
    let connection =
        ScriptedConnection::with(Options::new(), Http::new().send_timeout(timeout), build_scripted_router());
    connection.client.stall();
    connection.client.send(GET);
    connection.assert_closes_after(8);
}

#[test]
fn options_idle_timeouts_apply_to_http() {
    let stalled_body = "POST /echo HTTP/1.1\r\nContent-Length: 1\r\n\r\n";
    for kind in [IdleKind::Read, IdleKind::Write, IdleKind::All] {
        for request in ["GET", &format_get("/"), stalled_body] {
            let connection = ScriptedConnection::with(
                Options::new().idle(kind, 8 * SECOND),
                Http::new(),
                build_scripted_router(),
            );
            connection.ask(request);
            connection.assert_closes_after(8);
        }
        let connection = ScriptedConnection::with(
            Options::new().idle(kind, 8 * SECOND),
            Http::new(),
            build_scripted_router(),
        );
        connection.ask(format_get("/poll"));
        connection.test.advance(HOUR);
        assert_eq!(
            connection.is_open(),
            kind == IdleKind::Read,
            "the read-idle timeout must not apply while a response is pending"
        );
    }
}

#[test]
fn shutdown_waits_for_partially_received_headers() {
    for previous_request in ["", &format_get("/"), CHUNKED_POST] {
        let connection = ScriptedConnection::new();
        connection.ask(format!("{previous_request}GET / HT"));
        connection.test.shut_down();
        connection.test.advance(3 * SECOND);
        let reply = connection.ask("TP/1.1\r\n\r\nGET / HTTP/1.1\r\n\r\n");
        assert!(reply.contains("connection: close") && reply.matches("hello").count() == 1, "{reply}");
        assert!(connection.client.saw_eof());
    }
}

#[test]
fn a_response_that_hyper_abandons_at_the_clients_eof_ends_in_a_reset() {
    let http = Http::new().configure(|hyper| _ = hyper.http1().half_close(false));
    let connection = ScriptedConnection::with(Options::new(), http, build_scripted_router());
    assert!(connection.ask("GET /events HTTP/1.0\r\n\r\n").ends_with("event"));
    connection.client.half_close();
    connection.assert_was_reset();
}

#[test]
fn a_connection_cannot_change_to_http2_after_an_idle_period() {
    let connection = ScriptedConnection::new();
    for _ in 0..2 {
        assert!(connection.ask(GET).ends_with("hello"));
        connection.test.advance(5 * SECOND);
    }
    assert_eq!(connection.ask(HTTP2_PREFACE), "");
    assert!(connection.client.saw_eof() && matches!(*connection.serve_result.borrow(), Some(Err(_))));
}

#[test]
fn a_deep_pipeline_yields_to_the_loop_when_hyper_does() {
    let served = ScriptedConnection::new();
    let count_responses = || String::from_utf8_lossy(&served.client.read()).matches("hello").count();
    let first_turn_count = served.test.together(|| {
        served.client.send(GET.repeat(60));
        served.test.turn();
        count_responses()
    });
    assert!((1..=32).contains(&first_turn_count), "{first_turn_count} responses in one turn");
    assert_eq!(first_turn_count + count_responses(), 60);
}
