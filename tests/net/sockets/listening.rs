//! Binding, socket options, and accept limits and pauses.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ringloop::socket2::Socket;
use ringloop::{ErrorKind, local};

use super::manual_loop::*;

on_both_backends!(
    fn a_port_can_be_bound_again_by_the_task_that_closed_its_server(backend: Backend) {
        let event_loop = build_loop(backend);
        // A dedicated loopback address, so that no other test can bind the port while it is free.
        let mut server = event_loop.listen("127.0.71.1:0", || Echo).unwrap();
        let address = server.local_addr();
        let earlier_client = connect(server.local_addr());
        for _ in 0..10 {
            assert_echoes(connect(address), b"new client");
            server = call_on_loop(&event_loop, move || {
                server.close();
                local::event_loop().unwrap().listen(address, || Echo).unwrap()
            });
        }
        assert_echoes(earlier_client, b"still served");
    }

    fn a_unix_listener_shut_down_through_a_duplicate_descriptor_does_not_spin(backend: Backend) {
        let event_loop = build_loop(backend);
        let directory = tempfile::tempdir().unwrap();
        let listener = std::os::unix::net::UnixListener::bind(directory.path().join("socket")).unwrap();
        event_loop.listen(listener.try_clone().unwrap(), || Echo).unwrap();
        rustix::net::shutdown(&listener, rustix::net::Shutdown::Read).unwrap();
        assert_no_spin(&event_loop);
    }

    fn an_accepted_connection_reports_both_addresses(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let client = manual.accept(Options::new(), &recorder);
        let addresses = recorder.with(|conn| (conn.peer_addr().unwrap(), conn.local_addr().unwrap()));
        assert_eq!(addresses, (client.local_addr().unwrap(), client.peer_addr().unwrap()));
    }

    fn listening_on_a_hostname_works_and_a_second_bind_fails(backend: Backend) {
        let group = build_group(backend, 2);
        let address = group.listen("localhost:0", || Echo).unwrap().local_addr();
        assert!(address.ip().is_loopback());
        let error = group.listen(("localhost", address.port()), || Echo).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io(io::ErrorKind::AddrInUse));
        assert!(error.to_string().starts_with(&format!("cannot listen on localhost:{}: ", address.port())));
        assert_echoes(connect(address), b"the first is unharmed");
    }

    fn reuse_port_spreads_over_loops_and_lets_a_second_server_take_over(backend: Backend) {
        let old = build_group(backend, 2);
        let new = build_group(backend, 1);
        let options = Options::new().reuse_port(true);
        let first = old.listen_with(ANY_PORT, options.clone(), || Echo).unwrap();
        let clients: Vec<_> = (0..64).map(|_| connect(first.local_addr())).collect();
        clients.iter().for_each(|client| assert_echoes(client, b"old"));
        assert!(old.loops().iter().all(|event_loop| event_loop.metrics().connections > 0));

        let second = new.listen_with(first.local_addr(), options, || Echo).unwrap();
        first.close();
        let later: Vec<_> = (0..16).map(|_| connect(second.local_addr())).collect();
        later.iter().chain(&clients).for_each(|client| assert_echoes(client, b"both"));
        assert_eq!((old.metrics().connections, new.metrics().connections), (64, 16));
    }

    fn nodelay_and_keepalive_default_to_on_for_accepted_and_outbound_sockets(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let tuned = Options::new().nodelay(false).configure_socket(|socket| socket.set_keepalive(false));
        for (options, expected) in [(Options::new(), (true, true)), (tuned, (false, false))] {
            let accepted = RecordingHandler::new();
            let outbound = RecordingHandler::new();
            let _client = manual.accept(options.clone(), &accepted);
            local::connect_with(listener.local_addr().unwrap(), options, outbound.clone()).unwrap();
            manual.run_until_event(&outbound, Open);
            for recorder in [accepted, outbound] {
                let read = |socket: &Socket| Ok((socket.tcp_nodelay()?, socket.keepalive()?));
                assert_eq!(recorder.with(|conn| conn.with_socket(read)).unwrap(), expected);
            }
        }
    }

    fn an_option_can_be_set_on_an_open_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::echo();
        let client = manual.accept(Options::new(), &recorder);
        recorder.with(|conn| {
            conn.with_socket(|socket| socket.set_ttl_v4(9)).unwrap();
            assert_eq!(conn.with_socket(Socket::ttl_v4).unwrap(), 9);
        });
        assert_eq!(manual.with_peer(|| exchange(&client, b"unharmed")), b"unharmed");
    }

    fn invalid_options_fail_the_listen_with_their_cause(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let get_listen_error =
            |options| manual.listen_with(ANY_PORT, options, || Echo).unwrap_err().to_string();
        assert!(get_listen_error(Options::new().max_connections(0)).contains("max_connections is 0"));
        let hook = Options::new().configure_socket(|_| Err(io::Error::other("no such device")));
        assert_eq!(get_listen_error(hook), "cannot listen on 127.0.0.1:0: no such device");
    }

    fn an_adopted_listener_serves_clients_that_were_already_waiting(backend: Backend) {
        let group = build_group(backend, 2);
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let address = listener.local_addr().unwrap();
        let early = connect(address);
        assert_eq!(group.listen(listener, || Echo).unwrap().local_addr(), address);
        assert_echoes(&early, b"early");
        assert_echoes(connect(address), b"late");
        assert!(
            group.listen(early, || Echo).unwrap_err().to_string().ends_with("it is not a listening socket")
        );
    }

    fn a_listener_handed_to_a_successor_keeps_its_waiting_clients(backend: Backend) {
        let old = build_group(backend, 1);
        let new = build_group(backend, 1);
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let server = old.listen(listener.try_clone().unwrap(), || Echo).unwrap();
        assert_echoes(connect(server.local_addr()), b"old");
        server.close();
        let between = connect(server.local_addr());
        drop(old);
        new.listen(listener, || Echo).unwrap();
        assert_echoes(between, b"new");
    }

    fn a_paused_listener_leaves_clients_waiting_until_it_resumes(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let server = manual.listen(ANY_PORT, || Echo).unwrap();
        manual.run_until_idle();
        server.pause();
        let clients: Vec<_> = (0..5).map(|_| connect(server.local_addr())).collect();
        manual.run_until_idle();
        assert_eq!(manual.metrics().connections, 0);
        server.resume();
        manual.with_peer(|| clients.iter().for_each(|client| assert_echoes(client, b"at last")));
    }

    fn the_backlog_is_the_systems_maximum_unless_it_is_set(backend: Backend) {
        raise_open_files_limit();
        let manual = ManualLoop::new(backend);
        let somaxconn = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap();
        let client_limit = somaxconn.trim().parse::<usize>().unwrap().min(1500);
        // The loop does not run, so nothing is accepted. Linux queues `backlog + 1` connections.
        for (options, expected) in [(Options::new(), client_limit), (Options::new().backlog(3), 4)] {
            let server = manual.listen_with(ANY_PORT, options, || Echo).unwrap();
            assert_eq!(fill_listen_backlog(server.local_addr(), client_limit).len(), expected);
        }
    }

    fn closing_a_listener_frees_its_port_at_once_and_keeps_its_connections(backend: Backend) {
        let group = build_group(backend, 2);
        let server = group.listen(ANY_PORT, || Echo).unwrap();
        let client = connect(server.local_addr());
        assert_echoes(&client, b"before");
        server.close();
        let second_server = group.listen(server.local_addr(), || Echo).unwrap();
        // The old handle does not affect the new listener.
        server.close();
        server.pause();
        assert_echoes(&client, b"after");
        assert_echoes(connect(second_server.local_addr()), b"again");
        second_server.close();
        assert_eq!(
            TcpStream::connect(second_server.local_addr()).unwrap_err().kind(),
            io::ErrorKind::ConnectionRefused
        );
    }

    fn a_close_that_runs_before_the_queued_listen_still_closes(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let handle = manual.clone();
        let server = std::thread::spawn(move || handle.listen(ANY_PORT, || Echo)).join().unwrap().unwrap();
        let client = connect(server.local_addr());
        server.close();
        manual.run_until_idle();
        assert_eq!(manual.metrics().connections, 0);
        assert_is_reset(&client);
    }

    fn clients_over_max_connections_are_accepted_as_others_close(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let server = manual.listen_with(ANY_PORT, Options::new().max_connections(2), || Echo).unwrap();
        let clients: Vec<_> = (0..6).map(|_| connect(server.local_addr())).collect();
        for (client, waiting) in clients.into_iter().zip((1..=6).rev()) {
            manual.with_peer(|| assert_echoes(&client, b"my turn"));
            manual.run_until_idle();
            assert_eq!(manual.metrics().connections, waiting.min(2));
        }
    }

    fn max_connections_does_not_slow_accepting_below_the_limit(backend: Backend) {
        let count_turns = |options| {
            let manual = ManualLoop::new(backend);
            let server = manual.listen_with(ANY_PORT, options, || Echo).unwrap();
            manual.run_until_idle();
            let _clients: Vec<_> = (0..120).map(|_| connect(server.local_addr())).collect();
            let before = manual.metrics().turns;
            manual.run_until("all clients are accepted", || manual.metrics().connections == 120);
            manual.metrics().turns - before
        };
        // Take the minimum of five runs: a turn that is preempted accepts fewer clients.
        let count_min_turns = |options: Options| (0..5).map(|_| count_turns(options.clone())).min().unwrap();
        let unlimited = count_min_turns(Options::new());
        let limited = count_min_turns(Options::new().max_connections(1000));
        assert!(limited <= 2 * unlimited + 4, "{limited} turns with max_connections, {unlimited} without");
    }

    fn max_connections_applies_to_the_whole_group_with_and_without_reuse_port(backend: Backend) {
        for reuse_port in [false, true] {
            let group = build_group(backend, 2);
            let recorder = RecordingHandler::echo();
            let options = Options::new().max_connections(3).reuse_port(reuse_port);
            let handler = recorder.clone();
            let address = group.listen_with(ANY_PORT, options, move || handler.clone()).unwrap().local_addr();
            std::thread::scope(|scope| {
                for _ in 0..8 {
                    scope.spawn(|| (0..20).for_each(|_| assert_eq!(exchange(&connect(address), b"x"), b"x")));
                }
            });
            let mut open_count = 0;
            for event in recorder.events() {
                open_count += i32::from(event == Open) - i32::from(matches!(event, Closed(_)));
                assert!(open_count <= 3);
            }
        }
    }

    fn a_panic_in_the_factory_resets_one_client_and_releases_its_connection_slot(backend: Backend) {
        let group = build_group(backend, 1);
        let has_panicked = AtomicBool::new(false);
        let factory = move || if has_panicked.swap(true, Relaxed) { Echo } else { panic!("on purpose") };
        let (listener, address) = bind_loopback_listener();
        let first = connect(address);
        let server = group.listen_with(listener, Options::new().max_connections(1), factory).unwrap();
        assert_eq!(read_until_reset(first), b"");
        assert_echoes(connect(server.local_addr()), b"next");
    }

    fn a_reset_in_the_backlog_does_not_affect_other_clients(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let server = manual.listen(ANY_PORT, || Echo).unwrap();
        let mut resetting_client = connect(server.local_addr());
        resetting_client.write_all(b"never mind").unwrap();
        reset(resetting_client);
        manual.with_peer(|| assert_echoes(connect(server.local_addr()), b"next"));
        manual.run_until("both connections have closed", || manual.metrics().connections == 0);
    }
);
