//! Loops recover from descriptor exhaustion, and release all their resources.

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream};

use ringloop::{EventLoop, EventLoopGroup, Handler, Refusal};
use rustix::process::Resource;

use super::fixtures::*;
use super::process::*;
use crate::support::*;

/// Counts the log messages that contain "accept".
static ACCEPT_LOGS: LogRecorder = LogRecorder::containing("accept");

fn connect_waiting_clients(listener: &TcpListener) -> Vec<TcpStream> {
    // `RLIMIT_NOFILE` limits descriptor numbers, so clients moved above it use none of the server's.
    let move_above_limit = |client| rustix::io::fcntl_dupfd_cloexec(client, 64).unwrap().into();
    (0..200).map(|_| move_above_limit(connect(listener.local_addr().unwrap()))).collect()
}

/// Serves 200 waiting clients with 64 descriptors, and returns once accepting has failed.
fn exhaust_descriptors<H: Handler>(event_loop: &EventLoop, factory: fn() -> H) -> Vec<TcpStream> {
    ACCEPT_LOGS.listen(log::LevelFilter::Trace);
    let listener = bind_std_listener(200);
    let clients = connect_waiting_clients(&listener);
    set_soft_limit(Resource::Nofile, 64);
    event_loop.listen(listener, factory).unwrap();
    wait_until("accepting fails", || ACCEPT_LOGS.count() > 0);
    clients
}

on_both_backends!(
    fn descriptor_exhaustion_is_logged_once_and_accepting_resumes_as_clients_close(backend: Backend) {
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let thread = LoopThread::new(&event_loop);
            let clients = exhaust_descriptors(&event_loop, || Echo);
            assert_echoes(&clients[0], b"served meanwhile");
            thread.assert_no_spin();
            assert!(event_loop.metrics().connections < 64);
            clients.into_iter().for_each(|client| assert_echoes(client, b"served in turn"));
            assert_eq!(ACCEPT_LOGS.count(), 1);
        });
    }

    fn accepting_leaves_descriptors_for_the_rest_of_the_program(backend: Backend) {
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let _clients = exhaust_descriptors(&event_loop, || Echo);
            let _files = [(); 8].map(|()| File::open("/dev/null").unwrap());
        });
    }

    fn several_listeners_together_leave_descriptors_too(backend: Backend) {
        run_in_child(|| {
            ACCEPT_LOGS.listen(log::LevelFilter::Trace);
            let event_loop = build_loop(backend);
            let listeners = [(); 4].map(|()| bind_std_listener(200));
            let _clients = listeners.each_ref().map(connect_waiting_clients);
            set_soft_limit(Resource::Nofile, 64);
            let release = block_loop(&event_loop);
            listeners.into_iter().for_each(|listener| _ = event_loop.listen(listener, || Echo).unwrap());
            drop(release);
            wait_until("accepting fails", || ACCEPT_LOGS.count() == 4);
            let _files = [(); 8].map(|()| File::open("/dev/null").unwrap());
        });
    }

    fn each_handler_can_open_a_file_during_descriptor_exhaustion(backend: Backend) {
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let make_handler_with_file = || {
                let file = File::open("/dev/null").unwrap();
                on_data(move |conn, data| {
                    let _captured = &file;
                    conn.write(data);
                })
            };
            let clients = exhaust_descriptors(&event_loop, make_handler_with_file);
            clients.into_iter().for_each(|client| assert_echoes(client, b"served in turn"));
        });
    }

    fn raising_the_descriptor_limit_accepts_the_waiting_clients(backend: Backend) {
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let clients = exhaust_descriptors(&event_loop, || Echo);
            set_soft_limit(Resource::Nofile, 1024);
            clients.iter().for_each(|client| assert_echoes(client, b"all at once"));
        });
    }

    fn a_build_that_runs_out_of_descriptors_fails_and_leaks_none(backend: Backend) {
        run_in_child(|| {
            let before = ResourceSnapshot::capture();
            let group = (count_descriptors() as u64..64).find_map(|limit| {
                set_soft_limit(Resource::Nofile, limit);
                let result = EventLoopGroup::builder().backend(backend).loops(4).build();
                set_soft_limit(Resource::Nofile, 1024);
                let check_error = |error: &ringloop::Error| {
                    assert!(error.to_string().contains("open files"), "{error}");
                    before.assert_restored();
                };
                result.inspect_err(check_error).ok()
            });
            assert_every_loop_serves(&group.unwrap());
        });
    }

    fn a_thousand_dropped_groups_release_their_resources_while_handles_remain(backend: Backend) {
        run_in_child(|| {
            let before = ResourceSnapshot::capture();
            let serve_once = |_| {
                let group = build_group(backend, 2);
                let server = group.listen(ANY_PORT, || Echo).unwrap();
                let timer = group.loops()[1].schedule(LONG_TIMEOUT, || ()).unwrap();
                let client = connect(server.local_addr());
                assert_echoes(&client, b"once");
                reset(client);
                (group.next().clone(), server, timer)
            };
            let handles: Vec<_> = (0..1000).map(serve_once).collect();
            before.assert_restored();
            for (event_loop, server, _) in &handles {
                assert_eq!(event_loop.execute(|| ()).unwrap_err().reason(), Refusal::ShutDown);
                server.resume();
                server.close();
            }
        });
    }

    fn one_thread_can_run_twenty_loops_one_after_another(backend: Backend) {
        run_in_child(|| {
            let before = ResourceSnapshot::capture();
            for _ in 0..20 {
                let mut stepped = SteppedLoop::new(backend, DEFAULT_RING_BUFFERS);
                let mut client = connect(stepped.listen(ANY_PORT, || Echo).unwrap().local_addr());
                client.write_all(b"again").unwrap();
                stepped.turn_until("the reply is readable", |_| is_readable(&client));
                assert_eq!(read_exactly(client, 5), b"again");
            }
            before.assert_restored();
        });
    }

    fn serving_starts_no_kernel_worker(backend: Backend) {
        run_in_child(|| {
            let group = build_group(backend, 1);
            let server = group.listen(ANY_PORT, || Echo).unwrap();
            let data = random_bytes(1, 8 * MIB);
            assert!(exchange(&connect(server.local_addr()), &data) == data);
            let outbound = group.next().connect(server.local_addr(), on_data(|_, _| {})).unwrap();
            outbound.wait_connected().unwrap();
            outbound.write(&data);
            outbound.close();
            wait_until("both ends close", || group.metrics().connections == 0);
            let names = list_thread_names();
            assert!(!names.iter().any(|name| name.starts_with("iou-")), "{names:?}");
        });
    }
);
