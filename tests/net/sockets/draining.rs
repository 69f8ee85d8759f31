//! Graceful shutdown behaviour that depends on the kernel or on other threads.

use std::io::{ErrorKind, Read, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ringloop::{Conn, ConnHandle, Framing, Handler, State};

use super::manual_loop::*;
use super::transport::*;

const DOWNLOAD_LEN: usize = 8 * MIB;
/// More than a client's socket receive buffer holds, and less than the buffer of [`with_large_send_buffer`].
const BUFFERED_REPLY_LEN: usize = 256 * KIB;

fn with_large_send_buffer(options: Options) -> Options {
    options.configure_socket(|socket| socket.set_send_buffer_size(200 * KIB))
}

fn shut_down(event_loop: &ringloop::EventLoop, timeout: Duration) {
    event_loop.shutdown_gracefully(Duration::ZERO, timeout).unwrap();
}

/// Writes this many remaining bytes while the connection is writable, then closes.
struct StreamingDownload(usize);

impl Handler for StreamingDownload {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        self.on_writability(conn, true);
        data.len()
    }

    fn on_writability(&mut self, conn: &mut Conn<'_>, _: bool) {
        while conn.is_writable() {
            match self.0.checked_sub(16 * KIB) {
                Some(remaining) => {
                    conn.write(&[7; 16 * KIB]);
                    self.0 = remaining;
                }
                None => conn.close(),
            }
        }
    }
}

fn write_download(handle: &ConnHandle) {
    for _ in 0..DOWNLOAD_LEN / (16 * KIB) {
        if handle.wait_writable(TEST_TIMEOUT).is_err() || !handle.write(&[7; 16 * KIB]) {
            return;
        }
    }
    handle.close();
}

fn make_threaded_download() -> impl Handler {
    on_data(|conn, _| {
        let handle = conn.handle();
        thread::spawn(move || write_download(&handle));
    })
}

fn assert_download_completes<H: Handler>(backend: Backend, factory: fn() -> H) {
    for transport in TRANSPORTS {
        for (shuts_down, half_closes) in [(true, false), (false, true), (true, true)] {
            let event_loop = build_loop(backend);
            let mut client = transport.serve(&event_loop, with_small_send_buffer(Options::new()), factory);
            client.write_all(b"?").unwrap();
            read_exactly(&mut client, 1);
            if half_closes {
                client.half_close();
            }
            if shuts_down {
                shut_down(&event_loop, HOUR);
            }
            assert_eq!(read_to_end(client).len(), DOWNLOAD_LEN - 1, "{shuts_down} {half_closes}");
        }
    }
}

/// Returns a client whose entire reply is in the server's socket send buffer, mostly unsent.
fn request_buffered_reply(
    manual: &ManualLoop,
    transport: Transport,
    options: Options,
    half_closes: bool,
) -> (Box<dyn BlockingClient>, RecordingHandler) {
    let recorder = RecordingHandler::new().on(Data, |conn| _ = conn.write(&vec![7; BUFFERED_REPLY_LEN]));
    let handler = recorder.clone();
    let mut client = transport.serve(manual, with_large_send_buffer(options), move || handler.clone());
    manual.with_peer(|| client.write_all(b"?").unwrap());
    if half_closes {
        client.half_close();
    }
    manual.run_until("the reply is in the socket send buffer", || {
        manual.metrics().bytes_sent >= BUFFERED_REPLY_LEN as u64
    });
    manual.run_until_idle();
    (client, recorder)
}

on_both_backends!(
    fn a_download_completes_despite_a_shutdown_or_a_client_half_close(backend: Backend) {
        assert_download_completes(backend, || StreamingDownload(DOWNLOAD_LEN));
    }

    fn a_threaded_download_completes_despite_a_shutdown_or_a_client_half_close(backend: Backend) {
        assert_download_completes(backend, make_threaded_download);
    }

    fn a_threaded_download_completes_if_eof_arrives_with_the_request(backend: Backend) {
        for transport in TRANSPORTS {
            let event_loop = build_loop(backend);
            let make_delayed_download = || {
                on_data(|conn, _| {
                    let handle = conn.handle();
                    thread::spawn(move || {
                        thread::sleep(20 * MILLISECOND);
                        write_download(&handle);
                    });
                })
            };
            let mut client = transport.serve(&event_loop, Options::new(), make_delayed_download);
            client.write_all(b"?").unwrap();
            client.half_close();
            assert_eq!(read_to_end(client).len(), DOWNLOAD_LEN);
        }
    }

    fn shutdown_waits_for_a_threaded_download_while_its_client_does_not_read(backend: Backend) {
        let event_loop = build_loop(backend);
        let mut client = Transport::Tcp.serve(&event_loop, Options::new(), make_threaded_download);
        client.write_all(b"?").unwrap();
        read_exactly(&mut client, 1);
        shut_down(&event_loop, HOUR);
        assert!(!event_loop.await_termination(1200 * MILLISECOND).unwrap());
        assert_eq!(read_to_end(client).len(), DOWNLOAD_LEN - 1);
    }

    fn an_unfinished_threaded_download_ends_in_a_reset_and_not_eof(backend: Backend) {
        for transport in TCP_TRANSPORTS {
            let event_loop = build_loop(backend);
            let (sender, handles) = mpsc::channel();
            let factory = move || {
                let sender = sender.clone();
                on_data(move |conn, _| sender.send(conn.handle()).unwrap())
            };
            let mut client = transport.serve(&event_loop, Options::new(), factory);
            client.write_all(b"?").unwrap();
            let handle = receive_event(&handles);
            handle.wait_writable(TEST_TIMEOUT).unwrap();
            handle.write(b"the first part");
            // The handle stays alive without writing, like a producer that is still computing the second
            // part.
            shut_down(&event_loop, 800 * MILLISECOND);
            assert_eq!(read_until_reset(client), b"the first part");
        }
    }

    fn the_shutdown_timeout_resets_a_download(backend: Backend) {
        for transport in TCP_TRANSPORTS {
            let event_loop = build_loop(backend);
            let options = with_small_send_buffer(Options::new());
            let mut clients = [
                transport.serve(&event_loop, options.clone(), || StreamingDownload(DOWNLOAD_LEN)),
                transport.serve(&event_loop, options, make_threaded_download),
            ];
            for client in &mut clients {
                client.write_all(b"?").unwrap();
                read_exactly(client, 1);
            }
            shut_down(&event_loop, 20 * MILLISECOND);
            assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
            clients.into_iter().for_each(|client| _ = read_until_reset(client));
        }
    }

    fn a_client_that_never_stops_pipelining_gets_only_complete_replies(backend: Backend) {
        const REPLY_LEN: usize = 1000;
        let write_replies = |conn: &mut Conn<'_>, data: &[u8]| {
            let mut frames = Framing::lines(100).frames(data);
            while frames.next(conn).is_some() {
                conn.write(&[7; REPLY_LEN]);
            }
            frames.consumed()
        };
        let event_loop = build_loop(backend);
        let requests = format!("{:98}\n", "request").repeat(100);
        let address = event_loop
            .listen(ANY_PORT, move || RecordingHandler::with_data_hook(write_replies))
            .unwrap()
            .local_addr();
        let client = connect(address);
        thread::scope(|scope| {
            scope.spawn(|| while (&client).write_all(requests.as_bytes()).is_ok() {});
            read_exactly(&client, 100 * REPLY_LEN);
            shut_down(&event_loop, HOUR);
            // The kernel reports the reset once, to this read or to the other thread's write.
            let mut replies = Vec::new();
            let error =
                std::io::Read::read_to_end(&mut &client, &mut replies).err().map(|error| error.kind());
            assert!(matches!(error, None | Some(std::io::ErrorKind::ConnectionReset)), "{error:?}");
            assert_eq!(replies.len() % REPLY_LEN, 0);
            assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
        });
    }

    fn shutdown_waits_for_bytes_in_the_socket_send_buffer(backend: Backend) {
        for &transport in TCP_TRANSPORTS {
            for half_closes in [false, true] {
                let manual = ManualLoop::new(backend);
                let (mut client, _) = request_buffered_reply(&manual, transport, Options::new(), half_closes);
                shut_down(&manual, HOUR);
                manual.run_for(100 * MILLISECOND);
                assert_eq!(manual.state(), State::ShuttingDown);
                assert_eq!(manual.with_peer(|| read_to_end(&mut client)).len(), BUFFERED_REPLY_LEN);
                manual.run_until("the loop terminates", || manual.state() == State::Terminated);
            }
        }
    }

    fn shutdown_does_not_wait_for_a_unix_client_to_read_its_buffered_bytes(backend: Backend) {
        let event_loop = build_loop(backend);
        let factory = || on_data(|conn, _| _ = conn.write(b"reply"));
        let mut client = Transport::Unix.serve(&event_loop, Options::new().close_timeout(HOUR), factory);
        client.write_all(b"?").unwrap();
        read_exactly(&mut client, 1);
        shut_down(&event_loop, HOUR);
        assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
        assert_eq!(read_to_end(client), b"eply");
    }

    fn only_write_timeout_discards_the_socket_send_buffer(backend: Backend) {
        for &transport in TCP_TRANSPORTS {
            for timeout in ["close_timeout", "shutdown", "write_timeout"] {
                for half_closes in [false, true] {
                    let manual = ManualLoop::new(backend);
                    let limit = 20 * MILLISECOND;
                    let options = match timeout {
                        "close_timeout" => Options::new().close_timeout(limit),
                        "write_timeout" => Options::new().close_timeout(HOUR).write_timeout(10 * limit),
                        _ => Options::new().close_timeout(HOUR),
                    };
                    let (mut client, recorder) =
                        request_buffered_reply(&manual, transport, options, half_closes);
                    recorder.id().with(|conn| conn.close());
                    shut_down(&manual, if timeout == "shutdown" { limit } else { HOUR });
                    manual.run_until("the loop terminates", || manual.state() == State::Terminated);
                    let result = client.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
                    let expected = if timeout == "write_timeout" {
                        Err(ErrorKind::ConnectionReset)
                    } else {
                        Ok(BUFFERED_REPLY_LEN)
                    };
                    assert_eq!(result, expected, "{timeout} {half_closes}");
                }
            }
        }
    }
);
