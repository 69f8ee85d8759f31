//! The cost of a message in sends, system calls and allocations.

use std::io::{Read, Write};
use std::net::TcpStream;

use ringloop::{Bytes, Conn, Handler, KernelFeature};

use super::manual_loop::*;

const MESSAGE_COUNT: u64 = 100;

/// Echoes complete frames of this length.
struct FrameEcho(usize);

impl Handler for FrameEcho {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let complete_len = data.len() - data.len() % self.0;
        conn.write(&data[..complete_len]);
        conn.need(self.0);
        complete_len
    }
}

/// Echoes the first 16 bytes with `write`, and the rest with `write_shared` from its own copy of the message.
struct HeaderAndBody(Bytes);

impl Handler for HeaderAndBody {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(&data[..16]);
        conn.write_shared(self.0.slice(16..));
        data.len()
    }
}

/// Sends `message` in chunks that the loop reads separately, and reads the echo into `reply`.
fn run_round_trip(
    manual: &ManualLoop,
    mut client: &TcpStream,
    message: &[u8],
    chunk_len: usize,
    reply: &mut [u8],
) {
    for chunk in message.chunks(chunk_len) {
        let expected = manual.metrics().bytes_received + chunk.len() as u64;
        client.write_all(chunk).unwrap();
        manual.run_until("the chunk is read", || manual.metrics().bytes_received == expected);
    }
    client.set_nonblocking(true).unwrap();
    let mut filled = 0;
    manual.run_until("the echo is received", || {
        filled += client.read(&mut reply[filled..]).unwrap_or(0);
        filled == reply.len()
    });
    client.set_nonblocking(false).unwrap();
    assert!(reply == message);
}

/// Returns the allocations of the loop and its client for [`MESSAGE_COUNT`] messages, after warm-up.
fn count_frame_allocations(backend: Backend, length: usize, chunk_len: usize) -> u64 {
    count_allocations(move || FrameEcho(length), backend, length, chunk_len)
}

fn count_allocations<H: Handler>(
    factory: impl Fn() -> H + Send + Sync + 'static,
    backend: Backend,
    length: usize,
    chunk_len: usize,
) -> u64 {
    let manual = ManualLoop::new(backend);
    let client = connect(manual.listen(ANY_PORT, factory).unwrap().local_addr());
    let message = random_bytes(1, length);
    let mut reply = vec![0; length];
    let mut round = || {
        allocations::count_during(|| {
            (0..MESSAGE_COUNT).for_each(|_| run_round_trip(&manual, &client, &message, chunk_len, &mut reply))
        })
    };
    assert!(round() > 0, "the allocator is not counting");
    allocations::min_over_rounds(round)
}

on_both_backends!(
    fn many_writes_in_a_turn_make_one_send_for_each_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorders = [RecordingHandler::new(), RecordingHandler::new()];
        let clients = recorders.each_ref().map(|recorder| manual.accept(Options::new(), recorder));
        let data = random_bytes(1, 10_000);
        for chunk in data.chunks(10) {
            recorders.iter().for_each(|recorder| assert!(recorder.id().write(chunk)));
        }
        manual.with_peer(|| {
            clients.iter().for_each(|client| assert_eq!(read_exactly(client, data.len()), data))
        });
        assert_eq!(manual.metrics().sends, 2);
    }

    fn the_replies_to_a_pipeline_make_one_send(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::with_data_hook(|conn, requests| {
            requests.iter().filter(|_| conn.write(b"+OK\r\n")).count()
        });
        let mut client = manual.accept(Options::new(), &recorder);
        client.write_all(&[0; 1000]).unwrap();
        assert_eq!(manual.with_peer(|| read_exactly(&client, 5000)), b"+OK\r\n".repeat(1000));
        assert_eq!(manual.metrics().sends, 1);
    }

    fn writes_from_another_thread_during_a_turn_make_one_task_and_one_send(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let handle = recorder.with(|conn| conn.handle());
        let tasks = manual.metrics().tasks;
        std::thread::spawn(move || (0..1000).for_each(|_| assert!(handle.write(b"tick")))).join().unwrap();
        assert_eq!(manual.with_peer(|| read_exactly(&client, 4000)), b"tick".repeat(1000));
        assert_eq!((manual.metrics().tasks - tasks, manual.metrics().sends), (1, 1));
    }

    fn small_messages_allocate_nothing(backend: Backend) {
        assert_eq!(count_frame_allocations(backend, 64, 64), 0);
    }

    fn frames_that_arrive_in_parts_allocate_nothing(backend: Backend) {
        assert_eq!(count_frame_allocations(backend, 3000, 700), 0);
    }

    fn a_header_before_shared_bytes_allocates_nothing(backend: Backend) {
        let factory = || HeaderAndBody(random_bytes(1, 2000).into());
        assert_eq!(count_allocations(factory, backend, 2000, 2000), 0);
    }

    fn large_frames_need_no_allocation_per_frame(backend: Backend) {
        // The kernel splits a large frame into reads of varying length, so a buffer may still grow
        // occasionally.
        let allocations = count_frame_allocations(backend, 128 * KIB, 32 * KIB);
        assert!(allocations <= MESSAGE_COUNT / 20, "{allocations} allocations");
    }

    fn connections_that_are_ready_together_share_the_rings_system_calls(backend: Backend) {
        raise_open_files_limit();
        let manual = ManualLoop::new(backend);
        let rounds = 8;
        let count = 1000;
        let server = manual.listen(ANY_PORT, || Echo).unwrap();
        let clients: Vec<_> = (0..count).map(|_| connect(server.local_addr())).collect();
        manual.run_until("all clients are accepted", || manual.metrics().connections == count);
        manual.run_until_idle();
        let count_system_calls = |round| {
            let before = manual.metrics().system_calls;
            clients.iter().for_each(|mut client| client.write_all(b"?").unwrap());
            manual.run_until("all replies are sent", || manual.metrics().bytes_sent == round * count);
            clients.iter().for_each(|client| assert_eq!(read_exactly(client, 1), b"?"));
            manual.metrics().system_calls - before
        };
        // Take the minimum: a slow machine serves fewer connections per turn, and a new connection's first
        // time slices are shorter.
        let per_request = (1..=rounds).map(count_system_calls).min().unwrap() as f64 / count as f64;
        let is_byte_limit_enabled =
            |feature: &KernelFeature| feature.name.contains("byte limit") && feature.enabled;
        let expected = match backend {
            Backend::IoUring if manual.backend().features().iter().any(is_byte_limit_enabled) => 0.001..0.25,
            // An older kernel completes every receive at once, and each that finds the buffer pool empty
            // costs a `read`.
            Backend::IoUring => 0.001..1.0,
            // epoll needs a read and a send for each, and must not need more.
            _ => 2.0..2.25,
        };
        assert!(expected.contains(&per_request), "{per_request} system calls for each request");
    }
);
