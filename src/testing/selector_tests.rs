//! Tests of the selector contract, on io_uring, on epoll and on the simulated selector.

mod fixture;

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::event::PollFlags;
use socket2::SockRef;

use self::fixture::{Fixture, FixturePeer, TIMEOUT, TOKEN, generate_message};
use crate::backend::Backend;
use crate::clock::Time;
use crate::selector::{Event, Interest, Kind, READ_SIZE, Readiness, Token};

/// One message size for each receive target of the ring: a small buffer, a large buffer and a direct read.
const SIZES: [usize; 3] = [100, 9000, 30_000];

fn get_peer_addresses(clients: impl IntoIterator<Item = OwnedFd>) -> Vec<SocketAddr> {
    clients.into_iter().map(|client| TcpStream::from(client).peer_addr().unwrap()).collect()
}

/// Generates a test of each function for each backend, and for the simulator with `#[also(simulated)]`.
macro_rules! contract_tests {
    ($($(#[also($simulated:ident)])? fn $name:ident($fixture:ident: &mut Fixture) $body:block)+) => {$(
        mod $name {
            use super::*;

            fn check($fixture: &mut Fixture) $body

            #[test]
            #[cfg(feature = "io-uring")]
            fn io_uring() {
                if let Some(mut fixture) = Fixture::real(Backend::IoUring, 64) {
                    check(&mut fixture);
                }
            }

            #[test]
            fn epoll() {
                check(&mut Fixture::real(Backend::Epoll, 64).unwrap());
            }

            $(#[test]
            fn $simulated() {
                check(&mut Fixture::simulated());
            })?
        }
    )+};
}

contract_tests!(
    #[also(simulated)]
    fn input_stays_ordered_across_a_stop_and_ends_with_eof(f: &mut Fixture) {
        for size in SIZES {
            let (socket, mut peer) = f.open_warmed_up(size);
            f.assert_idle();
            f.selector.stop(socket);
            f.assert_idle();
            let data = generate_message(1, 25_000);
            peer.send(&data);
            peer.half_close();
            f.assert_idle();
            f.selector.start_recv(socket);
            f.expect_bytes(TOKEN, &data);
            assert!(matches!(f.next_event().1, Event::Eof));
            f.assert_idle();
        }
    }

    #[also(simulated)]
    fn eof_or_reset_that_arrives_with_data_is_reported(f: &mut Fixture) {
        for (size, is_reset) in SIZES.into_iter().flat_map(|size| [(size, false), (size, true)]) {
            let (socket, mut peer) = f.open_warmed_up(size);
            f.assert_idle();
            peer.send(b"last");
            if is_reset {
                peer.reset();
                f.wait_for_poll_flags(socket, PollFlags::ERR);
            } else {
                peer.half_close();
                f.wait_for_poll_flags(socket, PollFlags::RDHUP);
            }
            f.expect_bytes(TOKEN, b"last");
            match &f.collect_events()[..] {
                [Event::ReceiveFailed(_)] if is_reset => {}
                [Event::Eof] if !is_reset => {}
                events => panic!("after messages of {size}: {events:?}"),
            }
            f.selector.close(socket);
        }
    }

    #[also(simulated)]
    fn messages_of_varying_size_arrive_intact(f: &mut Fixture) {
        let mut random = fastrand::Rng::with_seed(1);
        let (_, mut peer) = f.open_warmed_up(1);
        let boundary_sizes = [1, 2047, 2048, 2049, 4096, 20_479, 20_480, 20_481, 40_960];
        for run in 0..60 {
            let size = random.choice(boundary_sizes).unwrap();
            (0..random.u64(1..20)).for_each(|round| f.transfer_message(&mut peer, run + round, size));
        }
        f.assert_idle();
    }

    fn messages_arrive_intact_when_the_large_pool_is_exhausted(f: &mut Fixture) {
        let mut connections: Vec<_> = (0..100).map(|_| f.open_warmed_up(9000)).collect();
        (0..)
            .zip(&connections)
            .for_each(|(index, (socket, _))| f.selector.set_token(*socket, Token::Source(index)));
        for round in 0..20 {
            (round..)
                .zip(&mut connections)
                .for_each(|(seed, (_, peer))| peer.send(&generate_message(seed, 9000)));
            let mut received = vec![Vec::new(); connections.len()];
            while received.iter().any(|bytes| bytes.len() < 9000) {
                let (Token::Source(index), Event::Received(buffer)) = f.next_event() else {
                    panic!("expected Event::Received")
                };
                received[index as usize].extend_from_slice(&buffer);
                f.selector.recycle(buffer);
            }
            assert!((round..).zip(received).all(|(seed, bytes)| bytes == generate_message(seed, 9000)));
        }
        f.assert_idle();
    }

    fn bytes_after_urgent_data_are_received(f: &mut Fixture) {
        for size in SIZES {
            let (socket, FixturePeer::Real(mut peer)) = f.open_warmed_up(size) else { unreachable!() };
            peer.write_all(b"before").unwrap();
            SockRef::from(&peer).send_out_of_band(b"!").unwrap();
            peer.write_all(b"after").unwrap();
            f.expect_bytes(TOKEN, b"beforeafter");
            f.assert_idle();
            f.selector.close(socket);
        }
    }

    fn task_work_queued_during_task_work_does_not_cause_spinning(f: &mut Fixture) {
        let (local, remote) = UnixStream::pair().unwrap();
        SockRef::from(&remote).set_send_buffer_size(0).unwrap();
        let [reader, writer] =
            [local, remote].map(|end| f.selector.add(end.into(), Kind::UnixStream, TOKEN).unwrap());
        let _wake_fd = f.selector.wake_fd().unwrap();
        f.selector.start_recv(reader);
        f.assert_idle();
        // Receiving these bytes makes `writer` writable, from inside the receive's task work.
        while f.send(writer, b"!") > 0 {}
        f.selector.poll(writer, Interest::WRITABLE, Readiness::Exhausted);
        for _ in 0..2 {
            if let (_, Event::Received(buffer)) = f.next_event() {
                f.selector.recycle(buffer);
            }
        }
        assert!(f.collect_events().is_empty());
        let calls = f.context.counters.system_calls.get();
        f.selector.select(Time::ZERO).unwrap();
        assert!(f.context.counters.system_calls.get() - calls <= 1);
        assert!(
            (0..5).any(|_| f.selector.prepare_sleep(Time::NEVER).unwrap()),
            "prepare_sleep returned false 5 times"
        );
    }

    fn read_batched_with_a_send_keeps_its_order_and_its_buffer(f: &mut Fixture) {
        let mut connections = [(); 3].map(|()| f.open_warmed_up(30_000));
        let [(first, _), (second, _), (third, _)] = connections;
        for (seed, (socket, peer)) in (0..).zip(&mut connections) {
            peer.send(&generate_message(seed, 1000));
            f.wait_for_poll_flags(*socket, PollFlags::IN);
        }
        f.select();
        assert_eq!(std::iter::from_fn(|| f.selector.next_due()).count(), 3);
        let read = |f: &mut Fixture, socket| match f.selector.next_completion(socket, 600) {
            Some((_, Event::Received(buffer))) => buffer,
            other => panic!("got {other:?}"),
        };
        // `second` is read ahead, and then awaits dispatch while `third` is dispatched.
        let first_buffer = read(f, first);
        let calls = f.context.counters.system_calls.get();
        for next in [second, third] {
            f.selector.hint_next_read(next, 600);
            assert_eq!(f.send(first, &first_buffer), 600);
        }
        assert!(*first_buffer == generate_message(0, 1000)[..600]);
        f.selector.recycle(first_buffer);
        for (socket, seed) in [(third, 2), (second, 1)] {
            let buffer = read(f, socket);
            assert!(*buffer == generate_message(seed, 1000)[..600]);
            f.selector.recycle(buffer);
        }
        let expected_calls = if f.backend == Some(Backend::IoUring) { 3 } else { 4 };
        assert_eq!(f.context.counters.system_calls.get() - calls, expected_calls);
        f.expect_bytes(TOKEN, &[0, 2, 1].map(|seed| generate_message(seed, 1000).split_off(600)).concat());
    }

    fn closing_a_socket_that_was_read_ahead_frees_its_buffer(f: &mut Fixture) {
        let (sender, _peer) = f.open_connection();
        for seed in 0..3 {
            let (socket, mut peer) = f.open_warmed_up(30_000);
            peer.send(&generate_message(seed, 1000));
            f.wait_for_poll_flags(socket, PollFlags::IN);
            f.select();
            assert_eq!(f.selector.next_due().unwrap().socket, socket);
            f.selector.hint_next_read(socket, READ_SIZE);
            f.send(sender, b"!");
            let unread = rustix::io::ioctl_fionread(f.selector.fd(socket).unwrap()).unwrap();
            assert_eq!((unread == 0, f.selector.unread(socket)), (f.backend == Some(Backend::IoUring), 1000));
            f.selector.close(socket);
            f.assert_idle();
        }
    }

    fn trim_keeps_buffers_that_hold_unreported_bytes(f: &mut Fixture) {
        // With 2 buffers, this burst overflows the completion queue.
        *f = Fixture::real(f.backend.unwrap(), 2).unwrap();
        for other_count in [15, 16, 17, 18, 19, 30] {
            let (socket, mut peer) = f.open_warmed_up(9000);
            let mut others: Vec<_> = (0..other_count).map(|_| f.open_connection()).collect();
            others.iter().for_each(|(other, _)| f.selector.start_recv(*other));
            f.assert_idle();
            f.selector.trim();
            others.iter_mut().for_each(|(_, peer)| peer.send(b"!"));
            peer.send(&generate_message(1, 9000));
            f.select();
            f.selector.trim();
            others.iter().for_each(|(other, _)| f.selector.close(*other));
            f.expect_bytes(TOKEN, &generate_message(1, 9000));
            f.selector.close(socket);
        }
    }

    fn trim_releases_a_pool_only_after_an_idle_period(f: &mut Fixture) {
        let (_, mut peer) = f.open_warmed_up(9000);
        for round in 0..3 {
            assert_eq!(f.selector.trim(), 0);
            f.transfer_message(&mut peer, round, 9000);
        }
        assert_eq!(f.selector.trim(), 0);
        assert_eq!(f.selector.trim() > 0, f.backend == Some(Backend::IoUring));
        assert_eq!(f.selector.trim(), 0);
        f.transfer_message(&mut peer, 3, 9000);
    }

    fn trim_releases_the_small_pool_only_after_a_full_cycle(f: &mut Fixture) {
        let (_, mut peer) = f.open_warmed_up(100);
        assert_eq!(f.selector.trim() + f.selector.trim(), 0);
        (0..64).for_each(|round| f.transfer_message(&mut peer, round, 100));
        // A buffer that is checked out must keep its bytes.
        peer.send(b"kept");
        let (_, Event::Received(buffer)) = f.next_event() else { panic!("expected Event::Received") };
        (0..3).for_each(|_| assert_eq!(f.selector.trim(), 0));
        assert_eq!(&*buffer, b"kept");
        f.selector.recycle(buffer);
        assert_eq!(f.selector.trim() > 0, f.backend == Some(Backend::IoUring));
        f.transfer_message(&mut peer, 0, 100);
    }

    #[also(simulated)]
    fn queued_bytes_are_unread_and_follow_a_new_token(f: &mut Fixture) {
        let (socket, mut peer) = f.open_connection();
        peer.send(b"hello");
        f.wait_for_poll_flags(socket, PollFlags::IN);
        assert_eq!(f.selector.unread(socket), 5);
        f.selector.start_recv(socket);
        f.select();
        assert_eq!(f.selector.unread(socket), 5);
        f.selector.set_token(socket, Token::Source(7));
        f.expect_bytes(Token::Source(7), b"hello");
        assert_eq!(f.selector.unread(socket), 0);
    }

    #[also(simulated)]
    fn nothing_is_reported_after_a_close(f: &mut Fixture) {
        let (socket, mut peer) = f.open_connection();
        f.selector.start_recv(socket);
        f.selector.poll_error(socket);
        peer.send(b"late");
        f.select();
        f.selector.close(socket);
        let (successor, _peer) = f.open_connection();
        f.selector.start_recv(successor);
        f.assert_idle();
    }

    #[also(simulated)]
    fn a_reset_is_reported_once_without_receiving_and_keeps_its_error(f: &mut Fixture) {
        let (socket, peer) = f.open_connection();
        f.selector.poll_error(socket);
        f.selector.poll_error(socket);
        f.assert_idle();
        peer.reset();
        assert!(matches!(f.next_event(), (TOKEN, Event::Error)));
        f.selector.poll_error(socket);
        f.assert_idle();
        assert_eq!(f.selector.take_error(socket).unwrap().kind(), ErrorKind::ConnectionReset);
        assert!(f.selector.take_error(socket).is_none());
    }

    #[also(simulated)]
    fn half_close_is_not_an_error_but_a_later_reset_is(f: &mut Fixture) {
        let (socket, peer) = f.open_connection();
        f.selector.start_recv(socket);
        peer.half_close();
        assert!(matches!(f.next_event().1, Event::Eof));
        f.selector.poll_error(socket);
        f.assert_idle();
        peer.reset();
        assert!(matches!(f.next_event().1, Event::Error));
        assert!(f.selector.take_error(socket).is_some());
    }

    #[also(simulated)]
    fn orderly_shutdown_is_not_an_error(f: &mut Fixture) {
        let (socket, peer) = f.open_connection();
        f.selector.poll_error(socket);
        f.selector.shutdown_write(socket).unwrap();
        peer.half_close();
        f.wait_for_poll_flags(socket, PollFlags::HUP);
        f.assert_idle();
    }

    #[also(simulated)]
    fn unacknowledged_is_positive_while_the_peer_stalls_and_zero_after_a_reset(f: &mut Fixture) {
        let (socket, peer) = f.open_connection();
        assert_eq!(f.selector.unacknowledged(socket), 0);
        while f.send(socket, &[0; 65536]) > 0 {}
        f.selector.poll(socket, Interest::WRITABLE, Readiness::Exhausted);
        assert!(f.selector.unacknowledged(socket) > 1);
        peer.reset();
        f.wait_for_poll_flags(socket, PollFlags::ERR);
        assert_eq!(f.selector.unacknowledged(socket), 0);
        assert!(matches!(f.next_event().1, Event::Ready(Interest::WRITABLE)));
    }

    fn close_cancels_every_request_and_sends_eof(f: &mut Fixture) {
        let (socket, FixturePeer::Real(mut peer)) = f.open_connection() else { unreachable!() };
        f.selector.start_recv(socket);
        f.selector.poll_error(socket);
        f.assert_idle();
        f.selector.close(socket);
        f.assert_idle();
        peer.set_read_timeout(Some(TIMEOUT)).unwrap();
        assert_eq!(peer.read_to_end(&mut Vec::new()).unwrap(), 0);
    }

    fn zero_limit_ends_an_accept_dispatch_and_requeues_the_listener(f: &mut Fixture) {
        let (socket, _, _clients) = f.open_listener(10);
        f.select();
        assert_eq!(f.selector.next_due().unwrap().socket, socket);
        (0..3).for_each(|_| assert!(f.selector.next_completion(socket, 1).is_some()));
        assert!(f.selector.next_completion(socket, 0).is_none());
        assert_eq!(f.collect_events().len(), 7);
        f.assert_idle();
    }

    #[also(simulated)]
    fn undispatched_sockets_block_no_other_socket_and_lose_no_input(f: &mut Fixture) {
        // More than the ring has buffers.
        let mut waiting: Vec<_> = (0..100).map(|_| f.open_connection()).collect();
        for (socket, peer) in &mut waiting {
            f.selector.start_recv(*socket);
            peer.send(b"early");
            f.select();
            assert_eq!(f.selector.next_due().unwrap().socket, *socket);
        }
        let (socket, mut peer) = f.open_connection();
        f.selector.start_recv(socket);
        for _ in 0..3 {
            waiting.iter_mut().for_each(|(_, peer)| peer.send(b"!"));
            peer.send(b"late");
            f.expect_bytes(TOKEN, b"late");
            f.collect_events();
        }
        for (socket, _) in &waiting {
            f.current_socket = Some(*socket);
            f.expect_bytes(TOKEN, b"early!!!");
            assert!(f.collect_events().is_empty());
        }
    }

    fn at_most_one_client_is_accepted_after_a_stop(f: &mut Fixture) {
        let (socket, _, _clients) = f.open_listener(20);
        f.selector.stop(socket);
        let late_count = f.collect_events().len();
        assert!(late_count <= 1);
        f.selector.start_accept(socket);
        f.next_event();
        f.selector.stop(socket);
        f.assert_idle();
        f.selector.start_accept(socket);
        assert_eq!(f.collect_events().len(), 19 - late_count);
    }

    fn accept_error_stops_accepting_until_restarted(f: &mut Fixture) {
        let (socket, ..) = f.open_listener(0);
        SockRef::from(&f.selector.fd(socket).unwrap()).shutdown(Shutdown::Read).unwrap();
        for _ in 0..2 {
            assert!(matches!(f.next_event().1, Event::Accepted(Err(_))));
            f.assert_idle();
            f.selector.start_accept(socket);
        }
    }

    fn a_closing_listener_returns_its_clients_in_order_and_frees_its_port(f: &mut Fixture) {
        for (selects_first, reported) in [(false, 0), (true, 0), (true, 2)] {
            let (socket, address, clients) = f.open_listener(5);
            if selects_first {
                f.select();
            }
            (0..reported).for_each(|_| _ = f.next_event());
            let returned = get_peer_addresses(f.selector.close_listener(socket, usize::MAX));
            let expected: Vec<_> = clients.iter().map(|client| client.local_addr().unwrap()).collect();
            assert_eq!(returned, expected[reported..]);
            TcpListener::bind(address).unwrap();
            f.assert_idle();
        }
    }

    fn a_closing_listener_leaves_the_rest_of_a_shared_backlog(f: &mut Fixture) {
        let (socket, _, _clients) = f.open_listener(10);
        let duplicate = TcpListener::from(f.selector.fd(socket).unwrap().try_clone_to_owned().unwrap());
        f.select();
        let returned = f.selector.close_listener(socket, 2).len();
        assert!(returned == 2 || returned == 3);
        assert_eq!(duplicate.incoming().map_while(Result::ok).count(), 10 - returned);
    }
);
