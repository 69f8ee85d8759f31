//! Slow, malformed and pipelining clients, and shutdown.

use std::convert::Infallible;
use std::net::Shutdown;
use std::rc::Rc;

use ringloop::Options;
use ringloop::http::Http;
use ringloop::http::hyper::{Response, service::service_fn};

use super::*;

fn count_protocol_errors(group: &EventLoopGroup) -> u64 {
    group
        .metrics()
        .closed_connections()
        .find(|(reason, _)| *reason == "protocol")
        .map_or(0, |(_, count)| count)
}

on_both_backends!(
    fn pipelined_requests_are_answered_in_order_after_the_clients_eof(backend: Backend) {
        let group = build_group(backend, 1);
        let mut client = connect(start_server(&group, build_router()));
        client.write_all(&[b"GET /slow HTTP/1.1\r\n\r\n", &GET.repeat(300)[..]].concat()).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_response(&client), (200, "at last".into()));
        (0..300).for_each(|_| assert_eq!(read_response(&client), (200, "hello".into())));
        assert_eq!(read_to_end(&client), b"");
    }

    fn hyper_service_can_be_non_send_and_use_the_peer_address(backend: Backend) {
        let group = build_group(backend, 1);
        let http = Http::new();
        let server = group.listen_async(ANY_PORT, move |stream| {
            let peer = Rc::new(stream.peer_addr().unwrap());
            http.serve(
                stream,
                service_fn(move |_| {
                    let peer = peer.clone();
                    async move { Ok::<_, Infallible>(Response::new(peer.to_string())) }
                }),
            )
        });
        let client = connect(server.unwrap().local_addr());
        assert_eq!(send_request(&client, GET), (200, client.local_addr().unwrap().to_string()));
    }

    fn malformed_requests_and_panics_close_only_their_own_connection(backend: Backend) {
        let group = build_group(backend, 1);
        let address = start_server(&group, build_router());
        let valid_client = connect(address);
        let malformed_client = connect(address);
        let panicking = connect(address);
        assert_serves(&valid_client);
        assert_eq!(send_request(&malformed_client, b"\x16\x03\x01 not HTTP\r\n\r\n").0, 400);
        assert_eq!(read_to_end(&malformed_client), b"");
        wait_until("the protocol error is counted", || count_protocol_errors(&group) == 1);
        (&panicking).write_all(b"GET /panic HTTP/1.1\r\n\r\n").unwrap();
        assert_is_reset(&panicking);
        assert_serves(&valid_client);
    }

    fn stalled_clients_are_closed_and_a_slow_service_is_not(backend: Backend) {
        let group = build_group(backend, 1);
        let timeout = Duration::from_millis(300);
        let router = build_router().route(
            "/late",
            get(async move || {
                sleep(2 * timeout).await;
                "late"
            }),
        );
        let http = Http::new().header_read_timeout(timeout);
        let server = group.listen_http_with(ANY_PORT, Options::new(), http, router).unwrap();
        // Pause accepting, so that all requests are sent before their timeouts start.
        server.pause();
        let send = |bytes: &[u8]| {
            let mut client = connect(server.local_addr());
            client.write_all(bytes).unwrap();
            client
        };
        let late = send(b"GET /late HTTP/1.1\r\n\r\n");
        let second_head = [GET, &GET[..20]].concat();
        let stalled = [b"", &GET[..20], &second_head, &HTTP2_PREFACE[..18], HTTP2_PREFACE].map(send);
        server.resume();
        stalled.iter().for_each(|client| _ = read_to_end(client));
        wait_until("each client except the idle HTTP/2 one is counted as a protocol error", || {
            count_protocol_errors(&group) >= 4
        });
        assert_eq!(read_response(&late), (200, "late".into()));
    }

    fn idle_http2_client_is_closed(backend: Backend) {
        let group = build_group(backend, 1);
        let http = Http::new().idle_timeout(Duration::from_millis(300));
        let server = group.listen_http_with(ANY_PORT, Options::new(), http, build_router()).unwrap();
        let empty_settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
        let get_root = [0, 0, 3, 1, 5, 0, 0, 0, 1, 0x82, 0x86, 0x84];
        server.pause();
        let mut client = connect(server.local_addr());
        client.write_all(&[HTTP2_PREFACE, &empty_settings, &get_root].concat()).unwrap();
        server.resume();
        assert!(read_to_end(&client).windows(5).any(|bytes| bytes == b"hello"));
    }

    fn timeout_of_zero_or_max_is_disabled(backend: Backend) {
        let group = build_group(backend, 1);
        for timeout in [Duration::ZERO, Duration::MAX] {
            let http = Http::new().header_read_timeout(timeout).idle_timeout(timeout).send_timeout(timeout);
            let server = group.listen_http_with(ANY_PORT, Options::new(), http, build_router()).unwrap();
            let client = connect(server.local_addr());
            (0..2).for_each(|_| assert_serves(&client));
            wait_until("no timer is pending", || group.metrics().pending_timers == 0);
            assert_serves(&client);
        }
    }

    fn a_reset_drops_the_request_in_progress(backend: Backend) {
        let group = build_group(backend, 1);
        let (sender, events) = channel();
        let pending_handler = move || {
            let (drop_sender, dropped) = channel::<()>();
            sender.send(dropped).unwrap();
            async move {
                std::future::pending::<()>().await;
                drop(drop_sender);
            }
        };
        let mut client = connect(start_server(&group, Router::new().route("/", get(pending_handler))));
        client.write_all(GET).unwrap();
        let dropped = receive_event(&events);
        reset(client);
        assert_eq!(dropped.recv_timeout(TEST_TIMEOUT), Err(std::sync::mpsc::RecvTimeoutError::Disconnected));
    }

    fn pipelined_responses_are_batched(backend: Backend) {
        let group = build_group(backend, 1);
        let mut client = connect(start_server(&group, build_router()));
        assert_serves(&client);
        let before = group.metrics().sends;
        client.write_all(&GET.repeat(100)).unwrap();
        (0..100).for_each(|_| assert_eq!(read_response(&client).0, 200));
        assert!(group.metrics().sends - before < 50);
    }

    fn client_accepted_just_before_shutdown_has_its_first_request_served(backend: Backend) {
        let group = build_group(backend, 1);
        let serve = async |mut stream: ringloop::asynchronous::Stream| {
            ringloop::local::event_loop().unwrap().shutdown_gracefully(Duration::ZERO, TEST_TIMEOUT)?;
            stream.stopping().await?;
            ringloop::asynchronous::AsyncWriteExt::write_all(&mut stream, b"late").await?;
            Http::new().serve(stream, build_router()).await
        };
        let client = connect(group.listen_async(ANY_PORT, serve).unwrap().local_addr());
        assert_eq!(read_exactly(&client, 4), b"late");
        assert_serves(&client);
        assert_eq!(read_to_end(&client), b"");
    }

    fn continuously_pipelining_client_gets_complete_replies_and_eof_at_shutdown(backend: Backend) {
        let group = build_group(backend, 1);
        let client = connect(start_server(&group, build_router()));
        let mut writer = client.try_clone().unwrap();
        std::thread::spawn(move || while writer.write_all(&GET.repeat(100)).is_ok() {});
        assert_eq!(read_response(&client).0, 200);
        begin_shutdown(&group);
        let replies = String::from_utf8(read_to_end(&client)).unwrap();
        assert!(replies.ends_with("hello") && replies.matches("connection: close").count() == 1);
    }

    fn a_graceful_shutdown_finishes_requests_and_closes_idle_connections(backend: Backend) {
        let group = build_group(backend, 2);
        let (router, started) = build_shutdown_router();
        let address = start_server(&group, router);
        let [unused, idle, mut waiting, uploading] = [(); 4].map(|()| connect(address));
        assert_serves(&idle);
        waiting.write_all(b"GET /wait HTTP/1.1\r\n\r\n").unwrap();
        receive_event(&started);
        let head = b"POST /echo HTTP/1.1\r\nContent-Length: 4\r\nExpect: 100-continue\r\n\r\n";
        assert_eq!(send_request(&uploading, head).0, 100);

        begin_shutdown(&group);
        assert!(read_to_end(&unused).is_empty() && read_to_end(&idle).is_empty());
        assert_eq!(read_response(&waiting), (200, "finished".into()));
        assert_eq!(send_request(&uploading, b"body"), (200, "body".into()));
        assert!(read_to_end(&waiting).is_empty() && read_to_end(&uploading).is_empty());
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }
);

#[cfg(feature = "tls")]
on_both_backends!(
    fn tls_eof_without_close_notify_between_requests_is_not_an_error(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = pki::Identity::new();
        let server =
            group.listen_http_with(ANY_PORT, identity.server(), Http::new(), build_router()).unwrap();
        for _ in 0..10 {
            let mut client = identity.client(server.local_addr());
            client.write_all(GET).unwrap();
            let mut reply = Vec::new();
            while !reply.ends_with(b"hello") {
                reply.extend(read_exactly(&mut client, 1));
            }
        }
        wait_until("every connection has closed", || group.metrics().connections == 0);
        let closes: Vec<_> = group.metrics().closed_connections().filter(|&(_, count)| count > 0).collect();
        assert_eq!(closes, [("peer", 10)]);
    }
);
