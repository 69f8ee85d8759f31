//! Public calls and destructors inside a `Layer` callback, while the connection table is borrowed.
//! Each takes effect, possibly in a later task, or returns an error that names the cause.

use std::cell::{Cell, RefCell};
use std::fmt::Debug;
use std::io::Write;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringloop::{
    Broadcast, CloseReason, Conn, ConnId, Datagram, DatagramHandler, EventLoop, Handler, Inbound, Interest,
    Layer, LayerError, LocalLoop, Options, Outbound, Signal, State, Udp, Watch, local,
};

use crate::support::*;

/// The callback that a case runs in, and the path that leads to it.
#[derive(Clone, Copy, Debug)]
enum LayerTrigger {
    Decode,
    EncodeWrite,
    EncodeHandleWrite,
    EncodeBroadcast,
    Close,
}

const TRIGGERS: [LayerTrigger; 5] = {
    use LayerTrigger::*;
    [Decode, EncodeWrite, EncodeHandleWrite, EncodeBroadcast, Close]
};

thread_local! {
    /// The action for the next [`CallbackLayer`] callback. Thread-local, since a layer factory must be
    /// `Send`.
    static PENDING_ACTION: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

fn run_pending_action() {
    if let Some(action) = PENDING_ACTION.take() {
        action();
    }
}

struct CallbackLayer;

impl Layer for CallbackLayer {
    fn decode(
        &mut self,
        data: &[u8],
        _: &mut Inbound<'_>,
        _: &mut Outbound<'_>,
    ) -> Result<usize, LayerError> {
        run_pending_action();
        Ok(data.len())
    }

    fn encode(&mut self, data: &[u8], outbound: &mut Outbound<'_>) -> Result<(), LayerError> {
        run_pending_action();
        outbound.write(data);
        Ok(())
    }

    fn close(&mut self, _: &CloseReason, _: &mut Outbound<'_>) {
        run_pending_action();
    }
}

/// A loop on the test's thread, with one connection that has a [`CallbackLayer`].
struct LayerFixture {
    local_loop: RefCell<LocalLoop>,
    handle: EventLoop,
    trigger: LayerTrigger,
    layered: (ConnId, TcpStream),
    /// The layered connection is its subscriber.
    broadcast: Broadcast,
}

/// Returns both ends of a new connection.
fn open_connection(options: Options, handler: impl Handler) -> (ConnId, TcpStream) {
    let (listener, address) = bind_loopback_listener();
    let remote_end = connect(address);
    (local::connect_with(listener.accept().unwrap().0, options, handler).unwrap(), remote_end)
}

impl LayerFixture {
    fn new(backend: ringloop::Backend, trigger: LayerTrigger) -> Self {
        let local_loop = loop_builder(backend).build_local().unwrap();
        let layered = open_connection(Options::new().layer(|| CallbackLayer), NoopHandler);
        let broadcast = Broadcast::new();
        layered.0.with(|conn| broadcast.subscribe(conn));
        let handle = local_loop.handle().clone();
        Self { local_loop: local_loop.into(), handle, trigger, layered, broadcast }
    }

    #[track_caller]
    fn run_until(&self, mut condition: impl FnMut() -> bool) {
        let deadline = Instant::now() + TEST_TIMEOUT;
        while !condition() {
            assert!(Instant::now() < deadline, "the condition is still false after {TEST_TIMEOUT:?}");
            self.local_loop.borrow_mut().turn(MILLISECOND).unwrap();
        }
    }

    /// Returns the result of `action`, which runs inside the layer.
    fn run_in_layer<T: 'static>(&self, action: impl FnOnce() -> T + 'static) -> T {
        let result = Rc::new(RefCell::new(None));
        let sender = result.clone();
        PENDING_ACTION.set(Some(Box::new(move || *sender.borrow_mut() = Some(action()))));
        let (id, remote_end) = &self.layered;
        match self.trigger {
            LayerTrigger::Decode => (&*remote_end).write_all(b"x").unwrap(),
            LayerTrigger::EncodeWrite => assert!(id.write(b"x")),
            LayerTrigger::EncodeHandleWrite => assert!(id.with(|conn| conn.handle()).unwrap().write(b"x")),
            LayerTrigger::EncodeBroadcast => assert!(self.broadcast.publish("x").unwrap() > 0),
            LayerTrigger::Close => id.with(|conn| conn.close()).unwrap(),
        }
        self.run_until(|| Rc::strong_count(&result) == 1);
        result.take().expect("the action panicked inside the layer")
    }

    /// `start` runs inside the layer, and must cause the counter to be incremented.
    fn expect_increment<T: 'static>(&self, start: impl FnOnce(EventCounter) -> T + 'static) {
        let counter = EventCounter::default();
        let observed = counter.clone();
        let _result = self.run_in_layer(move || start(counter));
        self.run_until(|| observed.get() > 0);
    }

    fn expect_layer_error<T: Debug, E: Debug + ToString>(
        &self,
        call: impl FnOnce() -> Result<T, E> + 'static,
    ) {
        let message = self.run_in_layer(|| call().unwrap_err().to_string());
        assert!(message.contains("inside a Layer callback"), "{message}");
    }

    /// Returns the input of `socket` up to EOF, or the error.
    fn read_to_end(&self, mut socket: TcpStream) -> std::io::Result<Vec<u8>> {
        let reader = std::thread::spawn(move || {
            let mut bytes = Vec::new();
            std::io::Read::read_to_end(&mut socket, &mut bytes).map(|_| bytes)
        });
        self.run_until(|| reader.is_finished());
        reader.join().unwrap()
    }

    /// Waits until `address` can be bound again.
    fn expect_listener_closed(&self, address: SocketAddr) {
        self.run_until(|| std::net::TcpListener::bind(address).is_ok());
    }
}

/// Counts calls, connections or datagrams.
#[derive(Clone, Default)]
struct EventCounter(Arc<AtomicUsize>);

impl EventCounter {
    fn increment(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Handler for EventCounter {
    fn on_open(&mut self, _: &mut Conn<'_>) {
        self.increment();
    }
}

impl DatagramHandler for EventCounter {
    fn on_datagram(&mut self, _: &Udp, _: Datagram<'_>) {
        self.increment();
    }
}

/// Watches a socket that is always writable.
fn watch_socket(interest: Interest, counter: EventCounter) -> Result<Watch, ringloop::Error> {
    let (socket, other_end) = UnixStream::pair().unwrap();
    local::watch(socket, interest, move |_, _| {
        let _open_end = &other_end;
        counter.increment();
        ControlFlow::Continue(())
    })
}

type LayerCase = (&'static str, fn(&LayerFixture));

fn run_cases(backend: ringloop::Backend, cases: &[LayerCase]) {
    for (name, case) in cases {
        for trigger in TRIGGERS {
            println!("{name} in {trigger:?}");
            case(&LayerFixture::new(backend, trigger));
        }
    }
}

const TASK_CASES: &[LayerCase] = &[
    ("local::execute", |fixture| fixture.expect_increment(|count| local::execute(move || count.increment()))),
    ("local::execute_tail", |fixture| {
        fixture.expect_increment(|count| local::execute_tail(move || count.increment()))
    }),
    ("local::submit", |fixture| fixture.expect_increment(|count| local::submit(move || count.increment()))),
    ("local::schedule", |fixture| {
        fixture.expect_increment(|count| local::schedule(MILLISECOND, move || count.increment()))
    }),
    ("local::schedule_at_fixed_rate", |fixture| {
        fixture.expect_increment(|count| {
            local::schedule_at_fixed_rate(Duration::ZERO, HOUR, move || count.increment())
        })
    }),
    ("local::spawn_blocking", |fixture| {
        fixture.expect_increment(|count| local::spawn_blocking(|| (), move |_| count.increment()))
    }),
    ("local::state, local::now and EventLoop::metrics", |fixture| {
        let connection_count = fixture.run_in_layer(|| {
            local::state::<Cell<Option<Instant>>>().set(Some(local::now()));
            local::event_loop().unwrap().metrics().connections
        });
        assert!(connection_count == 1 && local::state::<Cell<Option<Instant>>>().get().is_some());
    }),
    ("local::on_shutdown and EventLoop::shutdown_now", |fixture| {
        fixture.expect_increment(|count| {
            local::on_shutdown(move || count.increment()).unwrap();
            local::event_loop().unwrap().shutdown_now();
        });
        fixture.run_until(|| fixture.handle.state() == State::Terminated);
    }),
    ("EventLoop::submit", |fixture| {
        fixture.expect_increment(|count| local::event_loop().unwrap().submit(move || count.increment()))
    }),
    ("the cancel method of task handles", |fixture| {
        let shared = fixture.handle.schedule(HOUR, || ()).unwrap();
        let local = local::schedule(HOUR, || ()).unwrap();
        assert!(fixture.run_in_layer(move || shared.cancel() && local.cancel()));
    }),
];

const CONNECTION_CASES: &[LayerCase] = &[
    ("local::connect", |fixture| {
        let (_socket, address) = reserve_refusing_port();
        fixture.expect_layer_error(move || local::connect(address, NoopHandler));
    }),
    ("EventLoop::connect", |fixture| {
        let (_listener, address) = bind_loopback_listener();
        fixture.expect_increment(move |count| local::event_loop().unwrap().connect(address, count));
    }),
    ("EventLoop::listen", |fixture| {
        fixture.expect_increment(|count| {
            let server = local::event_loop().unwrap().listen(ANY_PORT, move || count.clone());
            connect(server.unwrap().local_addr())
        })
    }),
    ("Server::close", |fixture| {
        let server = fixture.handle.listen(ANY_PORT, || NoopHandler).unwrap();
        let address = server.local_addr();
        fixture.run_in_layer(move || server.close());
        fixture.expect_listener_closed(address);
    }),
    ("Server::pause and resume", |fixture| {
        let counter = EventCounter::default();
        let handler = counter.clone();
        let server = fixture.handle.listen(ANY_PORT, move || handler.clone()).unwrap();
        server.pause();
        let _client = connect(server.local_addr());
        fixture.run_in_layer(move || {
            server.pause();
            server.resume();
        });
        fixture.run_until(|| counter.get() == 1);
    }),
    ("ConnHandle of another connection", |fixture| {
        let (id, remote_end) = open_connection(Options::new(), NoopHandler);
        let handle = id.with(|conn| conn.handle()).unwrap();
        fixture.run_in_layer(move || {
            assert!(handle.is_writable() && handle.write(b"a"));
            assert!(handle.execute(|_: &mut NoopHandler, conn| _ = conn.write(b"b")));
            handle.close();
        });
        assert_eq!(fixture.read_to_end(remote_end).unwrap(), b"ab");
    }),
    ("ConnHandle of the layer's connection", |fixture| {
        let id = fixture.layered.0;
        let handle = id.with(|conn| conn.handle()).unwrap();
        fixture.run_in_layer(move || {
            handle.write(b"a");
            handle.abort();
        });
        fixture.run_until(|| id.with(|_| ()).is_none());
    }),
    ("Reply::send", |fixture| {
        let (id, remote_end) = open_connection(Options::new(), NoopHandler);
        let write_and_close = |_: &mut NoopHandler, conn: &mut Conn<'_>, ()| {
            conn.write(b"reply");
            conn.close();
        };
        let reply = id.with(|conn| conn.defer(write_and_close)).unwrap();
        fixture.run_in_layer(move || reply.send(()));
        assert_eq!(fixture.read_to_end(remote_end).unwrap(), b"reply");
    }),
    ("Broadcast::publish", |fixture| {
        let (id, remote_end) = open_connection(Options::new(), NoopHandler);
        let broadcast = fixture.broadcast.clone();
        id.with(|conn| broadcast.subscribe(conn));
        fixture.run_in_layer(move || broadcast.publish("news").unwrap());
        id.with(|conn| conn.finish());
        assert!(fixture.read_to_end(remote_end).unwrap().ends_with(b"news"));
    }),
];

const WATCH_CASES: &[LayerCase] = &[
    ("local::watch", |fixture| {
        fixture.expect_layer_error(|| watch_socket(Interest::WRITABLE, EventCounter::default()))
    }),
    ("Watch::set_interest", |fixture| {
        let counter = EventCounter::default();
        let watch = watch_socket(Interest::READABLE, counter.clone()).unwrap();
        assert!(fixture.run_in_layer(move || watch.set_interest(Interest::WRITABLE)));
        fixture.run_until(|| counter.get() > 0);
    }),
    ("Watch::cancel", |fixture| {
        let counter = EventCounter::default();
        let watch = watch_socket(Interest::WRITABLE, counter.clone()).unwrap();
        let observed = counter.clone();
        let count_at_cancel = fixture.run_in_layer(move || {
            assert!(watch.cancel());
            assert!(!watch.cancel() && !watch.set_interest(Interest::WRITABLE));
            observed.get()
        });
        fixture.run_until(|| Arc::strong_count(&counter.0) == 1);
        assert_eq!(counter.get(), count_at_cancel);
    }),
];

const SIGNAL_CASES: &[LayerCase] = &[
    ("local::on_signal", |fixture| fixture.expect_layer_error(|| local::on_signal(Signal::Hangup, || ()))),
    ("EventLoop::on_signal", |fixture| {
        fixture.expect_increment(|count| {
            local::event_loop().unwrap().on_signal(Signal::Hangup, move || count.increment()).unwrap();
            signal_hook::low_level::raise(libc::SIGHUP).unwrap();
        })
    }),
];

const UDP_CASES: &[LayerCase] = &[
    ("local::bind_udp", |fixture| {
        fixture.expect_layer_error(|| local::bind_udp(ANY_PORT, EventCounter::default()))
    }),
    ("local::connect_udp", |fixture| {
        let (_socket, address) = bind_std_udp(ANY_PORT);
        fixture.expect_layer_error(move || local::connect_udp(address, EventCounter::default()));
    }),
    ("EventLoop::bind_udp", |fixture| {
        fixture.expect_increment(|count| {
            let socket = local::event_loop().unwrap().bind_udp(ANY_PORT, move || count).unwrap();
            connect_udp_client(socket.local_addr()).send(b"x").unwrap();
        })
    }),
    ("Udp::send_to, flush and close", |fixture| {
        let (receiver, target) = bind_std_udp(ANY_PORT);
        let socket = local::bind_udp(ANY_PORT, EventCounter::default()).unwrap();
        let address = socket.local_addr();
        fixture.run_in_layer(move || {
            socket.send_to(b"datagram", target).unwrap();
            socket.flush();
            socket.close();
        });
        fixture.run_until(|| UdpSocket::bind(address).is_ok());
        assert_eq!(receive(&receiver), b"datagram");
    }),
    ("Udp::resume_reading", |fixture| {
        let counter = EventCounter::default();
        let socket = local::bind_udp(ANY_PORT, counter.clone()).unwrap();
        socket.pause_reading();
        connect_udp_client(socket.local_addr()).send(b"x").unwrap();
        fixture.run_in_layer(move || socket.resume_reading());
        fixture.run_until(|| counter.get() == 1);
    }),
    ("UdpHandle::close", |fixture| {
        let handle = local::bind_udp(ANY_PORT, EventCounter::default()).unwrap().handle();
        let address = handle.local_addr();
        fixture.run_in_layer(move || handle.close());
        fixture.run_until(|| UdpSocket::bind(address).is_ok());
    }),
];

on_both_backends!(
    fn tasks_and_timers_work_inside_a_layer(backend: Backend) {
        run_cases(backend, TASK_CASES);
    }

    fn connections_and_listeners_work_or_return_an_error_inside_a_layer(backend: Backend) {
        run_cases(backend, CONNECTION_CASES);
    }

    fn watches_work_or_return_an_error_inside_a_layer(backend: Backend) {
        run_cases(backend, WATCH_CASES);
    }

    fn signal_callbacks_are_added_or_return_an_error_inside_a_layer(backend: Backend) {
        run_in_child(|| run_cases(backend, SIGNAL_CASES));
    }

    fn udp_sockets_work_or_return_an_error_inside_a_layer(backend: Backend) {
        run_cases(backend, UDP_CASES);
    }
);

#[cfg(feature = "async")]
mod futures {
    use std::io::ErrorKind;
    use std::pin::{Pin, pin};
    use std::task::{Context, Poll, Waker};

    use ringloop::asynchronous::{self, AsyncReadExt, AsyncWriteExt, Listener, Stream, sleep, spawn_local};

    use super::*;

    impl LayerFixture {
        fn run_future<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> T {
            let task = spawn_local(future).unwrap();
            self.run_until(|| task.is_finished());
            task.join().unwrap()
        }

        fn open_stream(&self) -> (Stream, TcpStream) {
            let (listener, address) = bind_loopback_listener();
            let remote_end = connect(address);
            (self.run_future(Stream::connect(listener.accept().unwrap().0)).unwrap(), remote_end)
        }
    }

    #[track_caller]
    fn poll_once<T>(future: impl Future<Output = T>) -> T {
        match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => output,
            Poll::Pending => panic!("the future is pending"),
        }
    }

    const CASES: &[LayerCase] = &[
        ("spawn_local", |fixture| {
            fixture.expect_increment(|count| spawn_local(async move { count.increment() }))
        }),
        ("JoinHandle::cancel", |fixture| {
            let (stream, remote_end) = fixture.open_stream();
            let task = spawn_local(async move {
                let _stream = stream;
                sleep(HOUR).await;
            });
            let task = task.unwrap();
            fixture.run_in_layer(move || task.cancel());
            let error = fixture.read_to_end(remote_end).err().map(|error| error.kind());
            assert!(matches!(error, None | Some(ErrorKind::ConnectionReset)), "{error:?}");
        }),
        ("drop of a Stream", |fixture| {
            let (mut stream, remote_end) = fixture.open_stream();
            poll_once(stream.write_all(b"last")).unwrap();
            fixture.run_in_layer(move || drop(stream));
            assert_eq!(fixture.read_to_end(remote_end).unwrap(), b"last");
        }),
        ("drop of a WriteHalf", |fixture| {
            let (stream, remote_end) = fixture.open_stream();
            let (_reader, writer) = stream.into_split();
            fixture.run_in_layer(move || drop(writer));
            assert_eq!(fixture.read_to_end(remote_end).unwrap(), b"");
        }),
        ("Stream::abort", |fixture| {
            let (stream, remote_end) = fixture.open_stream();
            fixture.run_in_layer(move || stream.abort());
            assert_eq!(fixture.read_to_end(remote_end).unwrap_err().kind(), ErrorKind::ConnectionReset);
        }),
        ("Stream::connect", |fixture| {
            let (_socket, address) = reserve_refusing_port();
            fixture.expect_layer_error(move || poll_once(Stream::connect(address)));
        }),
        ("Stream::peer_addr", |fixture| {
            let (stream, _remote_end) = fixture.open_stream();
            fixture.expect_layer_error(move || stream.peer_addr());
        }),
        ("a write to a Stream", |fixture| {
            let (mut stream, _remote_end) = fixture.open_stream();
            fixture.expect_layer_error(move || poll_once(stream.write(b"x")));
        }),
        ("a shutdown of a Stream", |fixture| {
            let (mut stream, _remote_end) = fixture.open_stream();
            fixture.expect_layer_error(move || poll_once(stream.shutdown()));
        }),
        ("a read that resumes a paused Stream", |fixture| {
            let (mut stream, mut remote_end) = fixture.open_stream();
            let writer = std::thread::spawn(move || remote_end.write_all(&vec![1; MIB]).unwrap());
            fixture.run_until(|| stream.inspect(|conn| conn.is_paused()).unwrap());
            let mut stream = fixture.run_in_layer(move || {
                poll_once(stream.read_u8()).unwrap();
                stream
            });
            let rest = fixture.run_future(async move { stream.read_to_end(&mut Vec::new()).await });
            assert_eq!(rest.unwrap(), MIB - 1);
            writer.join().unwrap();
        }),
        ("Listener::bind", |fixture| {
            let mut listener = fixture.run_in_layer(|| Listener::bind(ANY_PORT).unwrap());
            let _client = connect(listener.local_addr());
            fixture.run_future(async move { listener.accept().await }).unwrap();
        }),
        ("drop of a Listener", |fixture| {
            let listener = Listener::bind(ANY_PORT).unwrap();
            let address = listener.local_addr();
            fixture.run_in_layer(move || drop(listener));
            fixture.expect_listener_closed(address);
        }),
        ("drop of a Sleep", |fixture| {
            let mut timer = sleep(HOUR);
            assert!(Pin::new(&mut timer).poll(&mut Context::from_waker(Waker::noop())).is_pending());
            fixture.run_in_layer(move || drop(timer));
            fixture.layered.0.with(|conn| conn.abort());
            fixture.layered.1.shutdown(std::net::Shutdown::Both).ok();
            fixture.run_until(|| fixture.handle.metrics().pending_timers == 0);
        }),
        ("UdpSocket::bind", |fixture| fixture.expect_layer_error(|| asynchronous::UdpSocket::bind(ANY_PORT))),
        ("drop of a UdpSocket", |fixture| {
            let socket = asynchronous::UdpSocket::bind(ANY_PORT).unwrap();
            let address = socket.local_addr();
            fixture.run_in_layer(move || drop(socket));
            fixture.run_until(|| UdpSocket::bind(address).is_ok());
        }),
    ];

    on_both_backends!(
        fn futures_and_their_sockets_work_or_return_an_error_inside_a_layer(backend: Backend) {
            run_cases(backend, CASES);
        }
    );
}
