//! Relays between two connections.

use std::io::Write;
use std::net::{Shutdown, SocketAddr};
use std::thread;

use ringloop::testing::TestLoop;
use ringloop::{Conn, Handler, Options, local};

use super::transport::*;
use crate::support::layers::PacketLayer;
use crate::support::*;

/// Consumes one byte, and relays the rest to this address.
struct Tunnel(SocketAddr);

impl Handler for Tunnel {
    fn on_data(&mut self, conn: &mut Conn<'_>, _: &[u8]) -> usize {
        assert!(conn.relay(local::connect(self.0, NoopHandler).unwrap()));
        1
    }
}

on_both_backends!(
    fn a_relay_forwards_and_counts_every_byte_and_forwards_each_eof(backend: Backend) {
        let request = random_bytes(1, 6 * MIB);
        let reply = random_bytes(2, 6 * MIB);
        for transport in TRANSPORTS {
            let event_loop = build_loop(backend);
            let (listener, address) = bind_loopback_listener();
            let mut client = transport.serve(&event_loop, Options::new(), move || Tunnel(address));
            thread::scope(|scope| {
                scope.spawn(|| {
                    let mut server = listener.accept().unwrap().0;
                    assert!(read_to_end(&server) == request[1..]);
                    reply.chunks(700_001).for_each(|chunk| server.write_all(chunk).unwrap());
                    server.shutdown(Shutdown::Write).unwrap();
                });
                client.write_all(&request).unwrap();
                client.half_close();
                assert!(read_to_end(client) == reply);
            });
            wait_until("both connections have closed", || event_loop.metrics().connections == 0);
            let metrics = event_loop.metrics();
            let total = 12 * MIB as u64;
            if *transport == Transport::Tcp {
                assert_eq!((metrics.bytes_received, metrics.bytes_sent), (total, total - 1));
            }
        }
    }

    fn a_reset_of_either_end_resets_the_other_after_the_received_bytes(backend: Backend) {
        let event_loop = build_loop(backend);
        let (listener, address) = bind_loopback_listener();
        let mut client = Transport::Tcp.serve(&event_loop, Options::new(), move || Tunnel(address));
        client.write_all(b"?").unwrap();
        let mut server = listener.accept().unwrap().0;
        let reply = random_bytes(1, MIB);
        thread::scope(|scope| {
            scope.spawn(|| server.write_all(&reply).unwrap());
            assert!(read_exactly(&mut client, MIB) == reply);
        });
        server.write_all(b"last").unwrap();
        reset(server);
        assert_eq!(read_until_reset(client), b"last");
    }
);

#[test]
fn a_relay_preserves_message_boundaries_and_forwards_an_earlier_eof() {
    struct KeepOpenOnEof;
    impl Handler for KeepOpenOnEof {
        fn on_eof(&mut self, _: &mut Conn<'_>, _: &[u8]) {}
    }
    let test = TestLoop::new();
    let [left, right] =
        [(); 2].map(|()| test.accept_with(Options::new().layer(PacketLayer::default), KeepOpenOnEof));
    [&left, &right].into_iter().for_each(|peer| _ = peer.ask(PacketLayer::packet(b'H', "")));
    right.send(PacketLayer::packet(b'E', ""));
    left.id().with(|conn| conn.relay(right.id()));
    assert_eq!((left.read(), left.saw_eof()), (PacketLayer::packet(b'E', "local").into(), true));
    let messages = [PacketLayer::packet(b'T', "a"), PacketLayer::packet(b'B', "")].concat();
    left.send(&messages);
    assert_eq!(right.read(), messages);
}

#[test]
fn a_close_of_one_end_of_a_relay_closes_the_other_and_an_abort_resets_it() {
    let test = TestLoop::new();
    for aborts in [false, true] {
        let left = test.accept(NoopHandler);
        let right = test.accept(NoopHandler);
        left.id().with(|conn| {
            conn.relay(right.id());
            if aborts { conn.abort() } else { conn.close() }
        });
        test.settle();
        assert_eq!((right.saw_eof(), right.saw_reset()), (!aborts, aborts));
    }
}
