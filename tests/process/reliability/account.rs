//! The memory account follows the heap, on every interface and layer.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use ringloop::socket2::SockRef;
use ringloop::{Broadcast, Conn, EventLoop, Handler, Options, ProxyProtocol, buffer_usage};

use crate::support::*;

/// The account and the heap's growth are within this factor of each other. A buffer's capacity can be twice the
/// part that has been written, and only that part is charged.
const FACTOR: isize = 2;
/// Besides, a connection has this much outside the account: its handler, a TLS session, hyper's state.
const PER_CLIENT: isize = 64 * KIB as isize;
const CLIENT_COUNT: usize = 16;
/// The length of a request or of a reply.
const LENGTH: usize = 900 * KIB;

/// The bytes in the account, and on the heap.
type Sample = (isize, isize);

/// The growth of the account and of the heap. The test's own thread, which plays the clients, is left out.
struct Meter<'a> {
    event_loop: &'a EventLoop,
    /// A new channel for each sample would be allocated on one thread and freed on the other.
    samples: (SyncSender<Sample>, Receiver<Sample>),
    origin: Sample,
    /// The sample with the largest account.
    peak: Sample,
}

impl<'a> Meter<'a> {
    fn new(event_loop: &'a EventLoop) -> Self {
        let meter = Self { event_loop, samples: mpsc::sync_channel(1), origin: (0, 0), peak: (0, 0) };
        Self { origin: meter.read(), ..meter }
    }

    fn read(&self) -> Sample {
        let sender = self.samples.0.clone();
        let take_sample = move || sender.send((buffer_usage() as isize, allocations::live_bytes())).unwrap();
        self.event_loop.execute(take_sample).unwrap();
        let (account, heap) = receive_event(&self.samples.1);
        (account, heap - allocations::thread_live_bytes())
    }

    /// Takes a sample, and returns the growth of the account.
    #[track_caller]
    fn assert_in_step(&mut self, label: &str) -> usize {
        let (account, heap) = self.read();
        let (account, heap) = (account - self.origin.0, heap - self.origin.1);
        let slack = PER_CLIENT * CLIENT_COUNT as isize;
        assert!(
            heap <= FACTOR * account + slack && account <= FACTOR * heap + slack,
            "{label}: the heap grew by {heap} bytes and the account by {account}"
        );
        self.peak = self.peak.max((account, heap));
        account.max(0) as usize
    }

    fn print_peak(&self, label: &str) {
        let (account, heap) = (self.peak.0 / 1024, self.peak.1 / 1024);
        eprintln!("{label}: account {account} KiB, heap {heap} KiB");
    }
}

trait Transport: Read + Write {}

impl<T: Read + Write> Transport for T {}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Peers {
    /// They read nothing, and never send their last byte.
    Stalled,
    Busy,
}

type Wrap = Box<dyn Fn(TcpStream) -> Box<dyn Transport>>;

/// What both ends put between the socket and a request.
struct Stack {
    name: &'static str,
    options: Options,
    wrap: Wrap,
    encode: fn(&[u8]) -> Vec<u8>,
}

impl Stack {
    fn new(name: &'static str, options: Options, encode: fn(&[u8]) -> Vec<u8>) -> Self {
        let options = options.configure_socket(|socket| socket.set_send_buffer_size(64 * KIB));
        Self { name, options, wrap: Box::new(|socket| Box::new(socket)), encode }
    }

    fn plain() -> Self {
        Self::new("plain", Options::new(), <[u8]>::to_vec)
    }

    fn proxy() -> Self {
        Self::new("PROXY", Options::new().layer(ProxyProtocol::required()), |request| {
            [b"PROXY TCP4 127.0.0.1 127.0.0.1 1 2\r\n", request].concat()
        })
    }

    #[cfg(feature = "tls")]
    fn tls() -> Self {
        let identity = pki::Identity::new();
        let config = std::sync::Arc::new(identity.client_config());
        let wrap = move |socket| {
            let session = rustls::ClientConnection::new(config.clone(), "localhost".try_into().unwrap());
            Box::new(rustls::StreamOwned::new(session.unwrap(), socket)) as _
        };
        Self { wrap: Box::new(wrap), ..Self::new("TLS", identity.server(), <[u8]>::to_vec) }
    }

    #[cfg(feature = "websocket")]
    fn websocket() -> Self {
        const UPGRADE: &[u8] =
            b"GET / HTTP/1.1\r\nHost: test\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
            Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\n\r\n";
        Self::new("WebSocket", Options::new().layer(ringloop::websocket::WebSocket::server()), |request| {
            let head = match request.len() {
                length @ ..126 => vec![0x82, 0x80 | length as u8],
                length => [&[0x82, 0xff], &(length as u64).to_be_bytes()[..]].concat(),
            };
            // A second message follows a short one, so that a stalled peer's first is whole.
            let ping: &[u8] = if request.len() < 126 { &[0x8a, 0x80, 0, 0, 0, 0] } else { &[] };
            [UPGRADE, &head, &[0; 4], request, ping].concat()
        })
    }

    fn all() -> Vec<Self> {
        vec![
            Self::plain(),
            Self::proxy(),
            #[cfg(feature = "tls")]
            Self::tls(),
            #[cfg(feature = "websocket")]
            Self::websocket(),
        ]
    }
}

/// A server, and what each of its clients sends.
struct Load {
    name: &'static str,
    listen: fn(&EventLoop, Options) -> SocketAddr,
    request: Vec<u8>,
    /// The server holds at least this much for a stalled client, and moves at least this much for a busy one.
    min_bytes: usize,
}

impl Load {
    fn new(name: &'static str, request: Vec<u8>, listen: fn(&EventLoop, Options) -> SocketAddr) -> Self {
        Self { name, listen, request, min_bytes: LENGTH / 2 }
    }

    /// Checks the account after every round of the clients' reads and writes, until all traffic has stopped.
    fn run(&self, backend: ringloop::Backend, stack: &Stack, peers: Peers) {
        let (event_loop, label) = (build_loop(backend), format!("{}, {}, {peers:?}", self.name, stack.name));
        let address = (self.listen)(&event_loop, stack.options.clone());
        let (request, mut buffer) = ((stack.encode)(&self.request), vec![0; 32 * KIB]);
        let request = &request[..request.len() - usize::from(peers == Peers::Stalled)];
        let mut meter = Meter::new(&event_loop);
        let open_client = |_| {
            let socket = connect(address);
            SockRef::from(&socket).set_recv_buffer_size(64 * KIB).unwrap();
            socket.set_nonblocking(true).unwrap();
            ((stack.wrap)(socket), request)
        };
        let mut clients: Vec<_> = (0..CLIENT_COUNT).map(open_client).collect();
        let count_bytes = |result: io::Result<usize>| match result {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            result => result.unwrap(),
        };
        let mut last_traffic = 0;
        wait_until(&format!("{label}: the load is complete"), || {
            for (client, unsent) in &mut clients {
                *unsent = &unsent[count_bytes(client.write(&unsent[..unsent.len().min(buffer.len())]))..];
                count_bytes(client.flush().map(|()| 0));
                if peers == Peers::Busy {
                    count_bytes(client.read(&mut buffer));
                }
            }
            let (account, metrics) = (meter.assert_in_step(&label), event_loop.metrics());
            let traffic = (metrics.bytes_received + metrics.bytes_sent) as usize;
            let amount = if peers == Peers::Stalled { account } else { traffic };
            std::mem::replace(&mut last_traffic, traffic) == traffic
                && amount >= CLIENT_COUNT * self.min_bytes
        });
        meter.print_peak(&label);
        event_loop.shutdown_now();
        assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
    }

    fn run_on(&self, backend: ringloop::Backend, stacks: &[Stack]) {
        for stack in stacks {
            self.run(backend, stack, Peers::Stalled);
            self.run(backend, stack, Peers::Busy);
        }
    }
}

struct WholeRequests;

impl Handler for WholeRequests {
    fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
        data.len() / LENGTH * LENGTH
    }
}

/// Answers the first input with `reply`.
fn listen_replying(
    event_loop: &EventLoop,
    options: Options,
    reply: impl Fn(&mut Conn<'_>) + Clone + Send + Sync + 'static,
) -> SocketAddr {
    let make_handler = move || {
        let mut reply = Some(reply.clone());
        on_data(move |conn, _| {
            if let Some(reply) = reply.take() {
                reply(conn);
            }
        })
    };
    event_loop.listen_with(ANY_PORT, options, make_handler).unwrap().local_addr()
}

fn download(name: &'static str, listen: fn(&EventLoop, Options) -> SocketAddr) -> Load {
    Load::new(name, b"go".to_vec(), listen)
}

/// Publishes `LENGTH` bytes once every client has subscribed.
fn listen_broadcasting(event_loop: &EventLoop, options: Options, message_len: usize) -> SocketAddr {
    let broadcast = Broadcast::new();
    listen_replying(event_loop, options, move |conn| {
        if broadcast.subscribe(conn) && broadcast.subscribers() == CLIENT_COUNT {
            (0..LENGTH / message_len).for_each(|_| _ = broadcast.publish_from(conn, vec![7; message_len]));
        }
    })
}

#[cfg(feature = "hyper")]
mod http {
    use axum::Router;
    use axum::body::{Body, Bytes};
    use axum::extract::Request;
    use axum::routing::any;
    use futures_util::StreamExt;

    use super::*;

    fn listen(event_loop: &EventLoop, options: Options) -> SocketAddr {
        let hold_request = async |request: Request| {
            std::future::pending::<()>().await;
            drop(request);
        };
        let read_body =
            async |body: Body| body.into_data_stream().all(async |chunk| chunk.is_ok()).await.to_string();
        let stream_chunks = async || {
            let chunks = (0..LENGTH / (8 * KIB)).map(|_| io::Result::Ok(Bytes::from(vec![7; 8 * KIB])));
            Body::from_stream(futures_util::stream::iter(chunks))
        };
        let router = Router::new()
            .route("/hold", any(hold_request))
            .route("/read", any(read_body))
            .route("/whole", any(async || vec![7; LENGTH]))
            .route("/chunks", any(stream_chunks))
            .with_state(());
        event_loop.listen_http_with(ANY_PORT, options, Default::default(), router).unwrap().local_addr()
    }

    fn encode_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    }

    /// A connection's start with large windows, `count` POST requests, and a PING that a stalled peer leaves unfinished.
    fn encode_http2(path: &str, count: u32, field_len: usize, body_len: usize) -> Vec<u8> {
        let window = (1u32 << 30).to_be_bytes();
        let mut wire = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        wire.extend(encode_frame(4, 0, 0, &[&[0, 4], &window[..]].concat()));
        wire.extend(encode_frame(4, 1, 0, &[]));
        wire.extend(encode_frame(8, 0, 0, &window));
        let field = [&b"\x00\x01x\x64"[..], &[b'a'; 100]].concat();
        let head = [
            b"\x83\x86\x01\x01h\x04",
            &[path.len() as u8][..],
            path.as_bytes(),
            &field.repeat(field_len / 100),
        ];
        for stream in (0..count).map(|index| 2 * index + 1) {
            wire.extend(encode_frame(1, 4, stream, &head.concat()));
            (0..body_len / 15_000).for_each(|_| wire.extend(encode_frame(0, 0, stream, &[7; 15_000])));
        }
        [wire, encode_frame(6, 0, 0, &[0; 8])].concat()
    }

    fn encode_http1(path: &str, body_len: usize) -> Vec<u8> {
        let head = format!("POST {path} HTTP/1.1\r\nHost: h\r\nContent-Length: {body_len}\r\n\r\n");
        [head.as_bytes(), &vec![7; body_len], b"\n"].concat()
    }

    fn run_loads(backend: ringloop::Backend, loads: Vec<(&'static str, Vec<u8>, usize, &[Peers])>) {
        for (name, request, min_bytes, modes) in loads {
            let load = Load { name, listen, request, min_bytes };
            modes.iter().for_each(|&peers| load.run(backend, &Stack::plain(), peers));
        }
    }

    const BOTH: &[Peers] = &[Peers::Stalled, Peers::Busy];

    on_both_backends!(
        fn the_account_follows_http1(backend: Backend) {
            run_in_child(|| {
                let head = [&b"GET /hold HTTP/1.1\r\nX: "[..], &[b'a'; 300 * KIB], b"\r\n\r\n"].concat();
                let loads = vec![
                    ("an HTTP/1 head", head, 256 * KIB, BOTH),
                    ("an unread HTTP/1 body", encode_http1("/hold", LENGTH), 128 * KIB, BOTH),
                    ("an HTTP/1 upload", encode_http1("/read", LENGTH), LENGTH, &[Peers::Busy]),
                    ("a whole HTTP/1 response", encode_http1("/whole", 0), LENGTH / 2, BOTH),
                    ("a streamed HTTP/1 response", encode_http1("/chunks", 0), 128 * KIB, BOTH),
                ];
                run_loads(backend, loads);
            });
        }

        fn the_account_follows_http2(backend: Backend) {
            run_in_child(|| {
                let loads = vec![
                    ("HTTP/2 heads", encode_http2("/hold", 50, 8000, 0), 256 * KIB, BOTH),
                    ("unread HTTP/2 bodies", encode_http2("/hold", 15, 0, 60_000), LENGTH / 2, BOTH),
                    ("HTTP/2 uploads", encode_http2("/read", 1, 0, 900_000), 900_000, &[Peers::Busy]),
                    ("a whole HTTP/2 response", encode_http2("/whole", 1, 0, 0), LENGTH / 2, BOTH),
                    ("a streamed HTTP/2 response", encode_http2("/chunks", 1, 0, 0), 256 * KIB, BOTH),
                ];
                run_loads(backend, loads);
            });
        }

        fn a_static_response_larger_than_the_budget_counts_for_nothing(backend: Backend) {
            run_in_child(|| {
                ringloop::set_buffer_budget(8 * MIB);
                let (event_loop, content): (_, &[u8]) = (build_loop(backend), vec![7; 24 * MIB].leak());
                let router = Router::new().route("/", any(async move || content));
                let address = event_loop.listen_http(ANY_PORT, router).unwrap().local_addr();
                let start_download = |()| {
                    let mut client = connect(address);
                    client.write_all(b"GET / HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n").unwrap();
                    read_exactly(&client, 1);
                    client
                };
                let clients = [(); 3].map(start_download);
                assert!(call_on_loop(&event_loop, buffer_usage) < 6 * MIB);
                clients.iter().for_each(|client| assert!(read_to_end(client).ends_with(content)));
            });
        }
    );
}

on_both_backends!(
    fn the_account_follows_the_input_of_handlers(backend: Backend) {
        run_in_child(|| {
            let load = Load::new("input", vec![7; LENGTH], |event_loop, options| {
                event_loop.listen_with(ANY_PORT, options, || WholeRequests).unwrap().local_addr()
            });
            load.run_on(backend, &Stack::all());
        });
    }

    fn the_account_follows_the_output_of_handlers(backend: Backend) {
        run_in_child(|| {
            let copied = download("copied writes", |event_loop, options| {
                listen_replying(event_loop, options, |conn| {
                    (0..LENGTH / KIB).for_each(|_| _ = conn.write(&[7; KIB]))
                })
            });
            let shared = download("shared writes", |event_loop, options| {
                listen_replying(event_loop, options, |conn| _ = conn.write_shared(vec![7; LENGTH].into()))
            });
            copied.run_on(backend, &Stack::all());
            shared.run_on(backend, &Stack::all());
        });
    }

    fn the_account_follows_writes_through_handles(backend: Backend) {
        run_in_child(|| {
            let load = download("handles", |event_loop, options| {
                listen_replying(event_loop, options, |conn| {
                    let handle = conn.handle();
                    let write_reply = move || {
                        for _ in 0..LENGTH / (4 * KIB) {
                            handle.write(&[7; 2 * KIB]);
                            handle.write_shared(vec![7; 2 * KIB].into());
                        }
                    };
                    thread::spawn(write_reply).join().unwrap();
                })
            });
            load.run_on(backend, &Stack::all());
        });
    }

    fn the_account_follows_broadcasts(backend: Backend) {
        run_in_child(|| {
            let copied = download("short messages", |event_loop, options| {
                listen_broadcasting(event_loop, options, 500)
            });
            let shared = download("long messages", |event_loop, options| {
                listen_broadcasting(event_loop, options, 4 * KIB)
            });
            copied.run_on(backend, &Stack::all());
            Load { min_bytes: LENGTH / 2 / CLIENT_COUNT, ..shared }.run_on(backend, &Stack::all());
        });
    }

    fn the_account_follows_what_waits_for_a_busy_loop(backend: Backend) {
        run_in_child(|| {
            let (event_loop, (sender, handles)) = (build_loop(backend), mpsc::channel());
            let topics: Vec<_> = (0..100).map(|_| Broadcast::new()).collect();
            let subscribed = topics.clone();
            let address = listen_replying(&event_loop, Options::new(), move |conn| {
                subscribed.iter().for_each(|topic| assert!(topic.subscribe(conn)));
                sender.send(conn.handle()).unwrap();
            });
            let mut client = connect(address);
            client.write_all(b"?").unwrap();
            let handle = receive_event(&handles);
            let ways: [(_, &(dyn Fn(usize) + Sync)); 4] = [
                ("messages", &|index| _ = topics[index % 100].publish(vec![7; 100]).unwrap()),
                ("copied writes", &|_| assert!(handle.write(&[7; 300]))),
                ("shared writes", &|_| assert!(handle.write_shared(vec![7; KIB].into()))),
                ("writes between closures", &|_| {
                    assert!(handle.write(b"x") && handle.execute(|_: &mut NoopHandler, _| ()))
                }),
            ];
            let _held = block_loop(&event_loop);
            for (way, queue) in ways {
                let (account, heap) = (buffer_usage() as isize, allocations::live_bytes());
                (0..20_000).for_each(queue);
                let (account, heap) = (buffer_usage() as isize - account, allocations::live_bytes() - heap);
                eprintln!("{way}: account {} KiB, heap {} KiB", account / 1024, heap / 1024);
                assert!(heap <= FACTOR * account && account <= FACTOR * heap, "{way}: {heap} and {account}");
            }
        });
    }

    #[cfg(feature = "async")]
    fn the_account_follows_streams(backend: Backend) {
        run_in_child(|| {
            let load = Load::new("stream echo", vec![7; LENGTH], |event_loop, options| {
                let echo = async |stream: ringloop::asynchronous::Stream| {
                    let (mut reader, mut writer) = tokio::io::split(stream);
                    tokio::io::copy(&mut reader, &mut writer).await.map(drop)
                };
                event_loop.listen_async_with(ANY_PORT, options, echo).unwrap().local_addr()
            });
            Load { min_bytes: 128 * KIB, ..load }.run_on(backend, &Stack::all());
        });
    }

    #[cfg(feature = "async")]
    fn the_account_follows_datagrams(backend: Backend) {
        use ringloop::asynchronous::UdpSocket;

        run_in_child(|| {
            for peers in [Peers::Stalled, Peers::Busy] {
                let (event_loop, label) = (build_loop(backend), format!("UDP, {peers:?}"));
                let bind_socket = move || {
                    let socket = UdpSocket::bind(ANY_PORT).unwrap();
                    let address = socket.local_addr();
                    ringloop::asynchronous::spawn_detached(async move {
                        let mut buffer = [0; 8 * KIB];
                        while peers == Peers::Busy
                            && let Ok((length, peer)) = socket.recv_from(&mut buffer).await
                        {
                            socket.send_to(&buffer[..length], peer).await.unwrap();
                        }
                        std::future::pending::<()>().await;
                    });
                    address
                };
                let clients: Vec<_> = (0..CLIENT_COUNT)
                    .map(|_| connect_udp_client(call_on_loop(&event_loop, bind_socket)))
                    .collect();
                let mut meter = Meter::new(&event_loop);
                wait_until("the datagrams are received", || {
                    clients.iter().for_each(|client| _ = client.send(&[7; 8 * KIB]).unwrap());
                    let account = meter.assert_in_step(&label);
                    let amount = if peers == Peers::Stalled {
                        account
                    } else {
                        event_loop.metrics().bytes_received as usize
                    };
                    amount >= CLIENT_COUNT * 128 * KIB
                });
                meter.print_peak(&label);
                event_loop.shutdown_now();
                assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
            }
        });
    }

    #[cfg(feature = "tls")]
    fn the_account_follows_unfinished_tls_handshakes(backend: Backend) {
        run_in_child(|| {
            let mut hello = vec![1, 0, 0xfd, 0xe8];
            hello.resize(64_000, 0);
            let encode_record =
                |part: &[u8]| [&[22, 3, 1], &(part.len() as u16).to_be_bytes()[..], part].concat();
            let load = Load::new(
                "a ClientHello",
                hello.chunks(16_000).flat_map(encode_record).collect(),
                |event_loop, options| {
                    event_loop.listen_with(ANY_PORT, options, || NoopHandler).unwrap().local_addr()
                },
            );
            let stack = Stack { wrap: Stack::plain().wrap, ..Stack::tls() };
            Load { min_bytes: 64_000, ..load }.run(backend, &stack, Peers::Stalled);
        });
    }

    fn an_uncharged_buffer_fails_the_comparison(backend: Backend) {
        run_in_child(|| {
            let load = Load::new("an uncharged buffer", vec![7; LENGTH], |event_loop, options| {
                let make_handler = || {
                    let mut uncharged = Vec::new();
                    on_data(move |_, data| uncharged.extend_from_slice(data))
                };
                event_loop.listen_with(ANY_PORT, options, make_handler).unwrap().local_addr()
            });
            let outcome = catch_unwind(AssertUnwindSafe(|| load.run(backend, &Stack::plain(), Peers::Busy)));
            assert!(outcome.unwrap_err().downcast::<String>().unwrap().contains("the heap grew by"));
        });
    }
);
