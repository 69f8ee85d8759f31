//! A one-way stream of datagrams, with the candidate at both ends: the sender on the server's CPU and the
//! receiver on the generator's. The sender has no flow control, and only intact datagrams count.

use std::io::IoSliceMut;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use quinn_udp::{BATCH_SIZE, RecvMeta, Transmit, UdpSocketState};
use ringloop::socket2::SockRef;
use ringloop::{Datagram, DatagramHandler, EventLoop, Udp, UdpOptions, local};
use ringloop_load::cpus;
use ringloop_load::round::{RoundConfig, Sample, WARM_UP_DIVISOR};
use tokio::io::Interest;

use crate::experiment::Experiment;
use crate::names;
use crate::row::{Metric, RATE, Row, Target};

const QUINN: &str = "quinn-udp";
/// ringloop on io_uring with `offload(false)`, which uses plain `sendmmsg` and `recvmmsg`.
const NO_OFFLOAD: &str = "no-offload";

/// The `SO_RCVBUF` that every candidate requests. The kernel caps it at `rmem_max`.
const RECEIVE_BUFFER: usize = 4 << 20;
const DATAGRAMS_PER_TASK: usize = 1024;
/// The limit of UDP over IPv4.
const MAX_UDP_PAYLOAD: usize = 65_507;

pub fn experiments() -> Vec<Experiment> {
    let stream = |name, size: usize| {
        let rate = Metric { shows_cpu: false, ..RATE };
        let rows = [
            Row::new(format!("UDP stream to one peer, {size} B"), rate, Target::Peer(1.0)).peers(&[QUINN]),
            Row::new(format!("UDP stream against no offload, {size} B"), rate, Target::Baseline(4.0))
                .baselines(&[NO_OFFLOAD]),
        ];
        Experiment::new(
            name,
            move |name: &str, config: &RoundConfig| measure_stream(name, size, config),
            rows,
        )
    };
    vec![stream("udp-stream-1200", 1200), stream("udp-stream-100", 100)]
}

#[repr(align(128))]
struct PaddedCounter(AtomicU64);

struct StreamState {
    payload: Vec<u8>,
    /// On its own cache line, to avoid false sharing with the sender.
    received: PaddedCounter,
    is_corrupted: AtomicBool,
    is_stopped: AtomicBool,
}

impl StreamState {
    fn record_datagram(&self, data: &[u8]) {
        if data == self.payload {
            self.received.0.store(self.received.0.load(Relaxed) + 1, Relaxed);
        } else {
            self.is_corrupted.store(true, Relaxed);
        }
    }

    /// Counts the received datagrams for `duration` after a warm-up, and then stops the stream.
    fn sample(&self, duration: Duration) -> Sample {
        thread::sleep(duration / WARM_UP_DIVISOR);
        let before = self.received.0.load(Relaxed);
        let start = Instant::now();
        thread::sleep(duration);
        let requests = self.received.0.load(Relaxed) - before;
        let elapsed = start.elapsed();
        self.is_stopped.store(true, Relaxed);
        Sample { requests, elapsed, ..Sample::default() }
    }
}

fn measure_stream(name: &str, size: usize, config: &RoundConfig) -> Result<Sample> {
    let payload = std::iter::repeat_with(|| fastrand::u8(..)).take(size).collect();
    let stream = Arc::new(StreamState {
        payload,
        received: PaddedCounter(0.into()),
        is_corrupted: false.into(),
        is_stopped: false.into(),
    });
    let sample =
        if name == QUINN { measure_quinn(&stream, config) } else { measure_ringloop(name, &stream, config) }?;
    ensure!(!stream.is_corrupted.load(Relaxed), "a received datagram differs from the payload");
    Ok(sample)
}

struct DatagramCounter(Arc<StreamState>);

impl DatagramHandler for DatagramCounter {
    fn on_datagram(&mut self, _: &Udp, datagram: Datagram<'_>) {
        self.0.record_datagram(datagram.data);
    }
}

fn measure_ringloop(name: &str, stream: &Arc<StreamState>, config: &RoundConfig) -> Result<Sample> {
    let settings = names::ringloop_settings(if name == NO_OFFLOAD { names::DEFAULT[0] } else { name });
    let (backend, wait) =
        settings.with_context(|| format!("{name} does not support the UDP stream experiment"))?;
    let start = |cpus| {
        cpus::run_on_cpus(cpus, || {
            let event_loop = EventLoop::builder().backend(backend).wait(wait).build()?;
            // The thread starts with the first task, and must do so now to inherit this thread's CPU.
            event_loop.execute(|| ()).ok().context("the loop did not start")?;
            Ok(event_loop)
        })
    };
    let receiver = start(&config.placement.generator)?;
    let sender = start(&config.placement.server)?;
    let options = UdpOptions::new()
        .offload(name != NO_OFFLOAD)
        .configure_socket(|socket| socket.set_recv_buffer_size(RECEIVE_BUFFER));
    let received = stream.clone();
    let sent = stream.clone();
    let to = receiver
        .bind_udp_with((Ipv4Addr::LOCALHOST, 0), options.clone(), || DatagramCounter(received))?
        .local_addr();
    let start_sending = move || {
        let socket = local::bind_udp_with((Ipv4Addr::LOCALHOST, 0), options, DatagramCounter(sent.clone()));
        send_batch(socket.expect("cannot bind a UDP socket on loopback"), to, sent);
    };
    sender.execute(start_sending).ok().context("the loop has stopped")?;
    Ok(stream.sample(config.duration))
}

fn send_batch(socket: Udp, to: SocketAddr, stream: Arc<StreamState>) {
    (0..DATAGRAMS_PER_TASK).for_each(|_| _ = socket.send_to(&stream.payload, to));
    if !stream.is_stopped.load(Relaxed) {
        let _ = local::execute(move || send_batch(socket, to, stream));
    }
}

fn measure_quinn(stream: &StreamState, config: &RoundConfig) -> Result<Sample> {
    let receiver = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    let sender = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    SockRef::from(&receiver).set_recv_buffer_size(RECEIVE_BUFFER)?;
    let to = receiver.local_addr()?;
    let placement = &config.placement;
    thread::scope(|scope| {
        let receiving =
            scope.spawn(|| cpus::run_on_cpus(&placement.generator, || receive_with_quinn(receiver, stream)));
        let sending =
            scope.spawn(|| cpus::run_on_cpus(&placement.server, || send_with_quinn(&sender, to, stream)));
        let sample = stream.sample(config.duration);
        [receiving, sending]
            .into_iter()
            .try_for_each(|end| end.join().ok().context("the sender or receiver thread panicked")?)?;
        Ok(sample)
    })
}

/// Copies each datagram into the buffer, as an application must, and sends the largest possible GSO batches.
fn send_with_quinn(socket: &UdpSocket, destination: SocketAddr, stream: &StreamState) -> Result<()> {
    let state = UdpSocketState::new(socket.into())?;
    let size = stream.payload.len();
    let segments = state.max_gso_segments().min(MAX_UDP_PAYLOAD / size);
    let mut buffer = Vec::new();
    while !stream.is_stopped.load(Relaxed) {
        buffer.clear();
        (0..segments).for_each(|_| buffer.extend_from_slice(&stream.payload));
        let transmit =
            Transmit { destination, ecn: None, contents: &buffer, segment_size: Some(size), src_ip: None };
        state.try_send(socket.into(), &transmit)?;
    }
    Ok(())
}

/// On tokio, as quinn itself uses it.
fn receive_with_quinn(socket: UdpSocket, stream: &StreamState) -> Result<()> {
    let state = UdpSocketState::new((&socket).into())?;
    let mut buffer = vec![0; BATCH_SIZE << 16];
    let mut metas = [RecvMeta::default(); BATCH_SIZE];
    let mut slots: Vec<_> = buffer.chunks_mut(1 << 16).map(IoSliceMut::new).collect();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let socket = tokio::net::UdpSocket::from_std(socket)?;
        while !stream.is_stopped.load(Relaxed) {
            let receive =
                socket.async_io(Interest::READABLE, || state.recv((&socket).into(), &mut slots, &mut metas));
            let Ok(count) = tokio::time::timeout(Duration::from_millis(20), receive).await else { continue };
            for (meta, slot) in metas.iter().zip(&slots).take(count?) {
                slot[..meta.len].chunks(meta.stride).for_each(|data| stream.record_datagram(data));
            }
        }
        Ok(())
    })
}
