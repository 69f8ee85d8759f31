//! Unusual socket states lose no bytes and cause no spin.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use ringloop::socket2::SockRef;

use super::fixtures::*;
use crate::support::*;

on_both_backends!(
    fn clients_that_reset_before_they_are_accepted_do_not_affect_others(backend: Backend) {
        let listener = bind_std_listener(64);
        let address = listener.local_addr().unwrap();
        (0..20).for_each(|_| reset(connect(address)));
        let client = connect(address);
        let event_loop = build_loop(backend);
        let make_address_writer =
            || on_data(|conn, _| write!(conn, "{}", conn.peer_addr().unwrap()).unwrap());
        event_loop.listen(listener, make_address_writer).unwrap();
        assert_eq!(exchange(&client, b"?"), client.local_addr().unwrap().to_string().as_bytes());
        wait_until("all connections have closed", || event_loop.metrics().connections == 0);
    }

    fn accepted_sockets_inherit_nodelay(backend: Backend) {
        let event_loop = build_loop(backend);
        let make_nodelay_writer = || {
            on_data(|conn, _| {
                let nodelay = conn.with_socket(|socket| socket.tcp_nodelay()).unwrap();
                conn.write(&[nodelay.into()]);
            })
        };
        assert_eq!(
            exchange(&connect(event_loop.listen(ANY_PORT, make_nodelay_writer).unwrap().local_addr()), b"?"),
            [1]
        );
    }

    fn an_adopted_socket_may_be_blocking_or_not(backend: Backend) {
        let event_loop = build_loop(backend);
        let listener = bind_std_listener(1);
        for nonblocking in [false, true] {
            let client = connect(listener.local_addr().unwrap());
            let (socket, _) = listener.accept().unwrap();
            socket.set_nonblocking(nonblocking).unwrap();
            event_loop.connect(socket, Echo).unwrap().wait_connected().unwrap();
            assert_no_spin(&event_loop);
            // The client reads nothing until it has written everything, so the server's socket send buffer
            // fills, and the loop must not block.
            let data = random_bytes(1, 12 * MIB);
            (&client).write_all(&data).unwrap();
            assert!(read_exactly(&client, data.len()) == data);
        }
    }

    fn a_unix_socket_reports_an_eof_that_came_with_its_data(backend: Backend) {
        let mut stepped = SteppedLoop::new(backend, DEFAULT_RING_BUFFERS);
        for length in [1, 4 * KIB, 20 * KIB] {
            let (mut client, socket) = UnixStream::pair().unwrap();
            let handle = stepped.connect(socket, Echo).unwrap();
            (0..2).for_each(|_| stepped.turn());
            client.write_all(&random_bytes(2, length)).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
            stepped.turn_until("the connection closes", |_| handle.is_closed());
            stepped.turn();
            assert!(read_to_end(client) == random_bytes(2, length));
        }
    }

    fn urgent_data_does_not_block_the_bytes_after_it(backend: Backend) {
        let mut stepped = SteppedLoop::new(backend, DEFAULT_RING_BUFFERS);
        let address = stepped.listen(ANY_PORT, || Echo).unwrap().local_addr();
        let mut client = stepped.admit(address, 1).remove(0);
        client.write_all(b"before ").unwrap();
        SockRef::from(&client).send_out_of_band(b"!").unwrap();
        client.write_all(b"after").unwrap();
        stepped.turn_until("all 12 bytes are echoed", |stepped| stepped.metrics().bytes_sent == 12);
        assert_eq!(read_exactly(client, 12), b"before after");
    }

    fn data_that_came_before_a_reset_is_delivered(backend: Backend) {
        let mut stepped = SteppedLoop::new(backend, DEFAULT_RING_BUFFERS);
        let (sender, received) = mpsc::channel();
        let factory = move || {
            let sender = sender.clone();
            on_data(move |_, data| sender.send(data.to_vec()).unwrap())
        };
        let address = stepped.listen(ANY_PORT, factory).unwrap().local_addr();
        let mut client = stepped.admit(address, 1).remove(0);
        client.write_all(b"last words").unwrap();
        reset(client);
        stepped.turn_until("the connection closes", |stepped| stepped.metrics().connections == 0);
        assert_eq!(received.try_iter().flatten().collect::<Vec<_>>(), b"last words");
    }

    fn a_paused_connection_that_is_reset_causes_no_spin(backend: Backend) {
        let event_loop = build_loop(backend);
        let (paused, ids) = mpsc::channel();
        let factory = move || {
            let paused = paused.clone();
            on_data(move |conn, _| {
                conn.pause_reading();
                paused.send(conn.id()).unwrap();
            })
        };
        let mut client = connect(event_loop.listen(ANY_PORT, factory).unwrap().local_addr());
        client.write_all(b"pause").unwrap();
        let id = receive_event(&ids);
        client.write_all(b"unread").unwrap();
        wait_until("receiving stops", || event_loop.metrics().pauses == 1);
        reset(client);
        assert_no_spin(&event_loop);
        wait_until("a resume detects the reset", || {
            event_loop
                .submit(move || id.with(|conn| conn.resume_reading()))
                .unwrap()
                .join()
                .unwrap()
                .is_none()
        });
    }

    fn a_closed_socket_with_a_duplicate_descriptor_does_not_affect_the_next_connection(backend: Backend) {
        let event_loop = build_loop(backend);
        let listener = bind_std_listener(1);
        let mut old_client = connect(listener.local_addr().unwrap());
        let (duplicate, _) = listener.accept().unwrap();
        let handle = event_loop.connect(duplicate.try_clone().unwrap(), Echo).unwrap();
        assert_echoes(&old_client, b"alive");
        handle.abort();
        wait_until("the connection closes", || handle.is_closed());

        let successor = connect(listener.local_addr().unwrap());
        event_loop.connect(listener.accept().unwrap().0, Echo).unwrap();
        assert_echoes(&successor, b"new");
        old_client.write_all(b"boo").unwrap();
        old_client.shutdown(Shutdown::Write).unwrap();
        assert_no_spin(&event_loop);
        assert_echoes(&successor, b"own bytes");
        assert_eq!(read_to_end(duplicate), b"boo");
    }
);
