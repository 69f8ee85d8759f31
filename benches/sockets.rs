//! Connections, framing, broadcasts and UDP, each driven by a blocking client on loopback.
//!
//! Echo under load is measured by `ringloop bench` and `benches/peers`.

mod support;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ringloop::socket2::SockRef;
use ringloop::{
    Broadcast, Bytes, CloseReason, Conn, ConnHandle, Datagram, DatagramHandler, Framing, Handler, Udp,
};
use support::{create_loops, measure_time};

const ANY_PORT: &str = "127.0.0.1:0";
const MAX_FRAME: usize = 2 * 1024 * 1024;

/// A handler whose `on_data` is the closure.
#[derive(Clone)]
struct DataHandler<F>(F);

impl<F: FnMut(&mut Conn<'_>, &[u8]) -> usize + 'static> Handler for DataHandler<F> {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        self.0(conn, data)
    }
}

fn echo(conn: &mut Conn<'_>, data: &[u8]) -> usize {
    conn.write(data);
    data.len()
}

fn connect(address: SocketAddr) -> TcpStream {
    let client = TcpStream::connect(address).unwrap();
    client.set_nodelay(true).unwrap();
    client
}

/// Times `count` requests and their replies.
fn measure_exchanges(mut client: &TcpStream, request: &[u8], reply_length: usize, count: u64) -> Duration {
    let mut reply = vec![0; reply_length];
    measure_time(|| {
        for _ in 0..count {
            client.write_all(request).unwrap();
            client.read_exact(&mut reply).unwrap();
        }
    })
}

/// The server answers each frame with one byte.
fn bench_framing(criterion: &mut Criterion) {
    type Encode = fn(&[u8]) -> Vec<u8>;
    let framings: [(&str, Framing, Encode); 3] = [
        ("lines", Framing::lines(MAX_FRAME), |body| [body, b"\r\n"].concat()),
        ("delimited", Framing::delimited(b"\r\n\r\n", MAX_FRAME), |body| [body, b"\r\n\r\n"].concat()),
        ("length prefix", Framing::length_prefixed(4, MAX_FRAME), |body| {
            [&(body.len() as u32).to_be_bytes(), body].concat()
        }),
    ];
    let mut group = criterion.benchmark_group("framing");
    for (backend, event_loop) in create_loops() {
        for (name, framing, encode) in framings {
            let acknowledge = move |conn: &mut Conn<'_>, data: &[u8]| {
                let mut frames = framing.frames(data);
                while frames.next(conn).is_some() {
                    conn.write(b"+");
                }
                frames.consumed()
            };
            let client =
                connect(event_loop.listen(ANY_PORT, move || DataHandler(acknowledge)).unwrap().local_addr());
            for (frames, size) in [(1000, 32), (1, 1024 * 1024)] {
                let request = encode(&vec![b'x'; size]).repeat(frames);
                group.throughput(Throughput::ElementsAndBytes {
                    elements: frames as u64,
                    bytes: request.len() as u64,
                });
                group.bench_function(format!("{name}/{frames} x {size} B/{backend}"), |bencher| {
                    bencher.iter_custom(|count| measure_exchanges(&client, &request, frames, count));
                });
            }
        }
    }
}

/// The server answers each byte with a prepared reply, using each write method.
fn bench_writes(criterion: &mut Criterion) {
    type WriteFn = fn(&mut Conn<'_>, &Bytes);
    let methods: [(&str, WriteFn); 4] = [
        ("write", |conn, reply| _ = conn.write(reply)),
        ("write_shared", |conn, reply| _ = conn.write_shared(reply.clone())),
        ("by id", |conn, reply| _ = conn.id().write(reply)),
        ("defer", |conn, reply| {
            conn.defer(|_: &mut Writer, conn, reply| _ = conn.write_shared(reply)).send(reply.clone())
        }),
    ];

    struct Writer(WriteFn, Bytes);

    impl Handler for Writer {
        fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
            data.iter().for_each(|_| self.0(conn, &self.1));
            data.len()
        }
    }

    let mut group = criterion.benchmark_group("writing");
    for (backend, event_loop) in create_loops() {
        for ((name, method), (writes, size)) in
            methods.into_iter().flat_map(|method| [(method, (1000, 32)), (method, (1, 1 << 20))])
        {
            let reply = Bytes::from(vec![7; size]);
            let client = connect(
                event_loop.listen(ANY_PORT, move || Writer(method, reply.clone())).unwrap().local_addr(),
            );
            group.throughput(Throughput::ElementsAndBytes {
                elements: writes as u64,
                bytes: (writes * size) as u64,
            });
            group.bench_function(format!("{name}/{writes} x {size} B/{backend}"), |bencher| {
                bencher
                    .iter_custom(|count| measure_exchanges(&client, &vec![0; writes], writes * size, count));
            });
        }
    }
}

/// Sends `Some(handle)` on open and `None` on close, and subscribes to the broadcast if there is one.
struct HandleReporter(Sender<Option<ConnHandle>>, Option<Broadcast>);

impl Handler for HandleReporter {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        if let Some(broadcast) = &self.1 {
            broadcast.subscribe(conn);
        }
        self.0.send(Some(conn.handle())).unwrap();
    }

    fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
        data.len()
    }

    fn on_close(&mut self, _: &mut Conn<'_>, _: CloseReason) {
        self.0.send(None).ok();
    }
}

fn bench_remote_writes(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("from other threads");
    for (backend, event_loop) in create_loops() {
        for (subscribers, messages, size) in
            [(1, 1000, 32), (1, 4, 64 * 1024), (500, 10, 32), (500, 1, 16 * 1024)]
        {
            let broadcast = Broadcast::new();
            let (sender, handles) = mpsc::channel();
            let shared = broadcast.clone();
            let server = event_loop
                .listen(ANY_PORT, move || HandleReporter(sender.clone(), Some(shared.clone())))
                .unwrap();
            let clients: Vec<_> = (0..subscribers).map(|_| connect(server.local_addr())).collect();
            let handles: Vec<_> = handles.iter().flatten().take(subscribers).collect();
            let message = Bytes::from(vec![7; size]);
            let mut received = vec![0; messages * size];
            let publish = || _ = broadcast.publish(message.clone()).unwrap();
            let write_to_each = || handles.iter().for_each(|handle| _ = handle.write(&message));
            group.throughput(Throughput::Elements((subscribers * messages) as u64));
            for (name, send) in [("broadcast", &publish as &dyn Fn()), ("ConnHandle", &write_to_each)] {
                group.bench_function(
                    format!("{name}/{subscribers} x {messages} x {size} B/{backend}"),
                    |bencher| {
                        bencher.iter(|| {
                            (0..messages).for_each(|_| send());
                            clients.iter().for_each(|mut client| client.read_exact(&mut received).unwrap());
                        });
                    },
                );
            }
        }
    }
}

fn bench_datagrams(criterion: &mut Criterion) {
    struct Echo;

    impl DatagramHandler for Echo {
        fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
            socket.send_to(datagram.data, datagram.from).unwrap();
        }
    }

    let mut group = criterion.benchmark_group("udp echo");
    for (backend, event_loop) in create_loops() {
        let client = UdpSocket::bind(ANY_PORT).unwrap();
        let mut reply = vec![0; 65_536];
        client.connect(event_loop.bind_udp(ANY_PORT, || Echo).unwrap().local_addr()).unwrap();
        client.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        for (burst, size) in [(1, 64), (32, 64), (32, 1400), (1, 60_000)] {
            let request = vec![7; size];
            group.throughput(Throughput::Elements(burst));
            group.bench_function(format!("{burst} x {size} B/{backend}"), |bencher| {
                bencher.iter(|| {
                    (0..burst).for_each(|_| _ = client.send(&request).unwrap());
                    (0..burst).for_each(|_| assert_eq!(client.recv(&mut reply).unwrap(), size));
                });
            });
        }
    }
}

/// Both benchmarks close with RST, so that no socket stays in TIME_WAIT.
fn bench_connects(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("connect and close");
    for (backend, event_loop) in create_loops() {
        let address = event_loop.listen(ANY_PORT, || DataHandler(echo)).unwrap().local_addr();
        group.bench_function(format!("accept, with one echo/{backend}"), |bencher| {
            bencher.iter(|| {
                let client = connect(address);
                measure_exchanges(&client, b"ping", 4, 1);
                SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
            });
        });
        let (sender, events) = mpsc::channel();
        group.bench_function(format!("dial/{backend}"), |bencher| {
            bencher.iter(|| {
                event_loop.connect(address, HandleReporter(sender.clone(), None)).unwrap();
                events.recv().unwrap().expect("the connect failed").abort();
                events.recv().unwrap();
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = support::criterion();
    targets = bench_framing, bench_writes, bench_remote_writes, bench_datagrams, bench_connects
}
criterion_main!(benches);
