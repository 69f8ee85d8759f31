//! Tests that memory use stays within the bound in `docs/reliability.md`, and is released after a burst.

use std::cell::RefCell;
use std::io::Write;
use std::mem::replace;
use std::net::{SocketAddr, TcpStream};

use ringloop::socket2::SockRef;
use ringloop::{Conn, EventLoop, Handler, LocalTaskHandle, Options, local};

use super::fixtures::*;
use super::process::resident_bytes;
use crate::support::*;

/// The allowance for a loop's own buffers, its pooled buffers, and allocator overhead.
const PER_LOOP_BYTES: usize = 24 * MIB;

/// Leaves all input unconsumed, as for an incomplete frame.
struct NonConsumingHandler;

impl Handler for NonConsumingHandler {
    fn on_data(&mut self, _: &mut Conn<'_>, _: &[u8]) -> usize {
        0
    }
}

/// Consumes frames of this length.
struct FixedFrameConsumer(usize);

impl Handler for FixedFrameConsumer {
    fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
        data.len() / self.0 * self.0
    }
}

struct HandleExporter(std::sync::mpsc::Sender<ringloop::ConnHandle>);

impl Handler for HandleExporter {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.0.send(conn.handle()).unwrap();
    }
}

fn count_closed_with(event_loop: &EventLoop, reason: &str) -> usize {
    event_loop.metrics().closed_connections().find(|(name, _)| *name == reason).unwrap().1 as usize
}

#[track_caller]
fn assert_rss_growth_at_most(before: usize, max_growth: usize) {
    let growth = resident_bytes().saturating_sub(before);
    assert!(
        growth <= max_growth,
        "RSS grew by {} KiB, and max_growth is {} KiB",
        growth / KIB,
        max_growth / KIB
    );
}

/// Waits for RSS to grow by 48 MiB after `allocate`, and to return to within 16 MiB of the baseline after `release`.
#[track_caller]
fn assert_memory_is_released<T, U>(allocate: impl FnOnce() -> T, release: impl FnOnce(T) -> U) {
    let before = resident_bytes();
    let allocated = allocate();
    wait_until("RSS has grown by 48 MiB", || resident_bytes() > before + 48 * MIB);
    let _retained = release(allocated);
    wait_until("the memory is released", || resident_bytes() < before + 16 * MIB);
}

/// Connects 800 clients that each send `request`. A long-lived timer is allocated after each, to fragment the heap.
fn connect_burst(event_loop: &EventLoop, address: SocketAddr, request: &[u8]) -> Vec<TcpStream> {
    raise_open_files_limit();
    let connect_client = |_| {
        let mut client = connect(address);
        client.write_all(request).unwrap();
        call_on_loop(event_loop, || _ = local::schedule(LONG_TIMEOUT, || ()).unwrap());
        client
    };
    (0..800).map(connect_client).collect()
}

#[test]
fn a_steady_load_of_bursts_keeps_its_buffers_across_trims() {
    const LARGE: usize = 64 * KIB;
    let test = ringloop::testing::TestLoop::new();
    let peer = test.accept(FixedFrameConsumer(LARGE));
    let request = vec![7; LARGE];
    peer.send([7]);
    let run_burst = || {
        request.chunks(KIB).for_each(|chunk| peer.send(chunk));
        (0..5000).for_each(|_| local::execute(|| ()).unwrap());
        (0..5000).for_each(|_| _ = local::schedule(MILLISECOND, || ()).unwrap());
        test.advance(700 * MILLISECOND);
        allocations::thread_live_bytes()
    };
    // A buffer that a trim had freed would be missing after some bursts and not after others. The trace only grows.
    let balances: Vec<_> = (0..12).map(|_| run_burst()).skip(2).collect();
    assert!(balances.is_sorted(), "{balances:?}");
    test.advance(3000 * MILLISECOND);
    assert!(allocations::thread_live_bytes() < balances[9] - 4 * LARGE as isize);
}

on_both_backends!(
    fn send_queue_memory_is_released_after_clients_reset(backend: Backend) {
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let options = Options::new().configure_socket(|socket| socket.set_send_buffer_size(8 * KIB));
            let large_reply = || on_data(|conn, _| (0..50).for_each(|_| _ = conn.write(&[7; 4 * KIB])));
            let address = event_loop.listen_with(ANY_PORT, options, large_reply).unwrap().local_addr();
            assert_memory_is_released(
                || connect_burst(&event_loop, address, b"?"),
                |clients| clients.into_iter().for_each(reset),
            );
        });
    }

    fn input_buffers_shrink_when_few_bytes_remain_unconsumed(backend: Backend) {
        const FRAME: usize = 100 * KIB;
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let address = event_loop.listen(ANY_PORT, || FixedFrameConsumer(FRAME)).unwrap().local_addr();
            assert_memory_is_released(
                || connect_burst(&event_loop, address, &[1; FRAME - 1]),
                |clients| {
                    clients.iter().for_each(|mut client| client.write_all(b"the end, and more").unwrap());
                    clients
                },
            );
        });
    }

    fn memory_is_released_after_a_burst_of_timers(backend: Backend) {
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let set_timers = || {
                let timer = |number| {
                    let payload = [number as u8; 100];
                    local::schedule(LONG_TIMEOUT, move || _ = std::hint::black_box(payload)).unwrap()
                };
                *local::state::<RefCell<Vec<_>>>().borrow_mut() = (0..300_000).map(timer).collect();
                local::schedule(LONG_TIMEOUT, || ()).unwrap();
            };
            let cancel_timers = || {
                let timers = local::state::<RefCell<Vec<LocalTaskHandle>>>().take();
                timers.into_iter().for_each(|timer| assert!(timer.cancel()));
            };
            assert_memory_is_released(
                || call_on_loop(&event_loop, set_timers),
                |()| call_on_loop(&event_loop, cancel_timers),
            );
        });
    }

    fn memory_is_released_after_a_burst_through_the_handle_of_an_open_connection(backend: Backend) {
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let (sender, handles) = std::sync::mpsc::channel();
            let make_handler = move || HandleExporter(sender.clone());
            let client = connect(event_loop.listen(ANY_PORT, make_handler).unwrap().local_addr());
            let handle = receive_event(&handles);
            let before = allocations::live_bytes();
            let held = block_loop(&event_loop);
            for index in 0..50_000 {
                assert!(index % 2 == 0 || handle.write(&[7; 10]));
                assert!(handle.execute(|_: &mut HandleExporter, _| ()));
            }
            assert!(handle.write(&[7; 200_000]));
            drop(held);
            read_exactly(&client, 450_000);
            wait_until("the memory is released", || allocations::live_bytes() < before + 32 * KIB as isize);
            wait_until("nothing is charged to the budget", || ringloop::buffer_usage() == 0);
        });
    }

    fn an_idle_connection_takes_less_than_a_kibibyte(backend: Backend) {
        run_in_child(|| {
            let total = cap_client_count(2000, 2);
            let event_loop = build_loop(backend);
            let address = event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr();
            let connect_client = || {
                let client = connect(address);
                assert_echoes(&client, &[1; 2 * KIB]);
                client
            };
            // The first clients touch every buffer of the ring's pool.
            (0..DEFAULT_RING_BUFFERS).for_each(|_| reset(connect_client()));
            let before = resident_bytes();
            let clients: Vec<_> = (0..total).map(|_| connect_client()).collect();
            assert_rss_growth_at_most(before, clients.len() * KIB);
        });
    }

    fn partial_frame_memory_is_bounded_by_max_connections_and_max_input(backend: Backend) {
        const MAX_INPUT: usize = 32 * KIB;
        run_in_child(|| {
            let total = cap_client_count(2000, 2);
            let event_loop = build_loop(backend);
            let admitted = total / 10;
            let options = Options::new().max_connections(admitted).max_input(MAX_INPUT);
            let address =
                event_loop.listen_with(ANY_PORT, options, || NonConsumingHandler).unwrap().local_addr();
            let before = resident_bytes();
            let send_partial_frame =
                |mut client: TcpStream| client.write_all(&[1; MAX_INPUT]).map(|()| client).unwrap();
            let clients: Vec<_> = (0..total).map(|_| send_partial_frame(connect(address))).collect();
            let held = (admitted * MAX_INPUT) as u64;
            wait_until("the partial frames are received", || event_loop.metrics().bytes_received == held);
            assert_no_spin(&event_loop);
            assert_eq!(event_loop.metrics().connections, admitted as u64);
            assert_rss_growth_at_most(before, PER_LOOP_BYTES + admitted * 2 * MAX_INPUT);

            for mut client in clients {
                client.write_all(b"too much").unwrap();
                assert_eq!(read_to_end(client), b"");
            }
            wait_until("all connections are closed with input_limit", || {
                count_closed_with(&event_loop, "input_limit") == total
            });
            assert_rss_growth_at_most(before, PER_LOOP_BYTES + admitted * 2 * MAX_INPUT);
        });
    }

    fn send_queues_of_non_reading_clients_are_bounded_by_the_high_water_mark(backend: Backend) {
        const HIGH_WATER: usize = 4 * KIB;
        const KERNEL_BUFFER: usize = 8 * KIB;
        run_in_child(|| {
            let total = cap_client_count(2000, 2);
            let mut stepped = SteppedLoop::new(backend, DEFAULT_RING_BUFFERS);
            // Small socket buffers make each read small, and keep the kernel's own memory modest.
            let options = Options::new().water_marks(HIGH_WATER, HIGH_WATER).configure_socket(|socket| {
                socket.set_send_buffer_size(KERNEL_BUFFER)?;
                socket.set_recv_buffer_size(KERNEL_BUFFER)
            });
            let address = stepped.listen_with(ANY_PORT, options, || Echo).unwrap().local_addr();
            let before = resident_bytes();
            let mut clients = Vec::new();
            while clients.len() < total {
                clients.extend(stepped.admit(address, 100.min(total - clients.len())));
            }
            for client in clients.iter().map(SockRef::from) {
                client.set_send_buffer_size(KERNEL_BUFFER).unwrap();
                client.set_recv_buffer_size(KERNEL_BUFFER).unwrap();
            }
            let mut received = 0;
            let mut received_at_last_fill = u64::MAX;
            let mut idle_turns = 0;
            stepped.turn_until("the server stops reading", |stepped| {
                let metrics = stepped.metrics();
                let has_read = replace(&mut received, metrics.bytes_received) != received;
                idle_turns = if has_read { 0 } else { idle_turns + 1 };
                // A turn serves only a few connections, so the clients write again only after 10 turns without a
                // read.
                if idle_turns < 10 {
                    return false;
                }
                idle_turns = 0;
                clients.iter().for_each(|client| _ = fill_send_buffer(client));
                replace(&mut received_at_last_fill, received) == received
                    && metrics.queued_output > (total * HIGH_WATER) as u64
            });
            // One read overshoots the high-water mark, and another may complete before the pause takes effect.
            let per_connection = HIGH_WATER + 2 * (2 * KERNEL_BUFFER);
            let metrics = stepped.metrics();
            let held = (metrics.bytes_received - metrics.bytes_sent) as usize;
            assert!(held <= total * per_connection, "each connection holds {} bytes", held / total);
            assert_rss_growth_at_most(before, PER_LOOP_BYTES + total * 2 * per_connection);
            clients.into_iter().for_each(reset);
        });
    }
);
