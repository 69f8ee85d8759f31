//! GSO and GRO are transparent to handlers and peers, and each datagram keeps its own metadata.

use std::cell::OnceCell;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::SystemTime;

use crate::support::*;
use ringloop::socket2::Socket;
use ringloop::{Datagram, DatagramHandler, Ecn, Endpoint, Error, EventLoop, Udp, UdpOptions, local};
use seccompiler::{
    SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

#[derive(Debug, PartialEq)]
struct ReceivedDatagram {
    data: Vec<u8>,
    full_length: usize,
    from: SocketAddr,
    to: SocketAddr,
    ecn: Ecn,
    received_at: Option<SystemTime>,
    turn: u64,
}

/// Sends each datagram and error on the channel, and pauses reading at the payload `pause`.
struct DatagramRecorder(Sender<Result<ReceivedDatagram, Error>>);

impl DatagramHandler for DatagramRecorder {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        let Datagram { data, full_length, from, to, ecn, received_at, .. } = datagram;
        if data == b"pause" {
            socket.pause_reading();
            local::state::<OnceCell<Udp>>().get_or_init(|| socket.clone());
        }
        let turn = local::event_loop().unwrap().metrics().turns;
        self.0
            .send(Ok(ReceivedDatagram { data: data.to_vec(), full_length, from, to, ecn, received_at, turn }))
            .ok();
    }

    fn on_error(&mut self, _: &Udp, error: Error) {
        self.0.send(Err(error)).ok();
    }
}

struct RecordingServer {
    address: SocketAddr,
    received: Receiver<Result<ReceivedDatagram, Error>>,
}

impl RecordingServer {
    fn new(
        event_loop: &EventLoop,
        endpoint: impl Endpoint<Address = SocketAddr>,
        options: UdpOptions,
    ) -> Self {
        let (sender, received) = channel();
        let address =
            event_loop.bind_udp_with(endpoint, options, || DatagramRecorder(sender)).unwrap().local_addr();
        Self { address, received }
    }

    fn receive_datagrams(&self, count: usize) -> Vec<ReceivedDatagram> {
        (0..count).map(|_| receive_event(&self.received).unwrap()).collect()
    }
}

/// Runs `sends` in one turn on a new socket, and asserts that the socket reports no error.
fn send_from_new_socket(
    event_loop: &EventLoop,
    from: &'static str,
    options: UdpOptions,
    sends: impl FnOnce(&Udp) + Send + 'static,
) {
    let (sender, errors) = channel();
    call_on_loop(event_loop, move || {
        let socket = local::bind_udp_with(from, options, DatagramRecorder(sender)).unwrap();
        sends(&socket);
        socket.close();
    });
    assert_eq!(errors.iter().filter_map(|received| Some(received.err()?.to_string())).next(), None);
}

fn send_all(event_loop: &EventLoop, options: UdpOptions, to: SocketAddr, datagrams: &[Vec<u8>]) {
    let datagrams = datagrams.to_vec();
    let from = if to.is_ipv4() { ANY_PORT } else { "[::1]:0" };
    send_from_new_socket(event_loop, from, options, move |socket| {
        datagrams.iter().for_each(|data| socket.send_to(data, to).unwrap())
    });
}

/// Returns runs of datagrams with equal, decreasing, increasing and zero lengths. All fit in a default
/// receive buffer.
fn make_mixed_datagrams(seed: u64) -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let runs = (0..8).map(|_| ([0, 1, 7, 64, 1200, 1201, 1472][random.usize(..7)], random.usize(1..8)));
    let lengths = runs.flat_map(|(length, count)| vec![length; count]);
    lengths.zip(100 * seed..).map(|(length, seed)| random_bytes(seed, length)).collect()
}

fn make_numbered_datagrams(count: u16) -> Vec<Vec<u8>> {
    (0..count).map(|number| number.to_be_bytes().to_vec()).collect()
}

fn into_payloads(received: Vec<ReceivedDatagram>) -> Vec<Vec<u8>> {
    received.into_iter().map(|received| received.data).collect()
}

/// Binds a socket with `UDP_GRO`, which receives each GSO send as one message.
fn bind_gro_socket() -> (UdpSocket, SocketAddr) {
    let (socket, address) = bind_std_udp(ANY_PORT);
    set_option(&socket, libc::IPPROTO_UDP, libc::UDP_GRO, 1).unwrap();
    (socket, address)
}

/// The kernel refuses GSO without checksums.
fn disable_checksums(socket: &Socket) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_NO_CHECK, 1)
}

/// The kernel refuses GSO above the MTU, but fragments a single datagram.
fn set_small_mtu(socket: &Socket) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_MTU, 1280)
}

/// Makes every `IPPROTO_UDP` socket option fail on this thread, as on a kernel without GSO and GRO. A socket
/// is opened on the thread that calls `bind_udp`.
fn refuse_udp_options() {
    let level = SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::IPPROTO_UDP as u64);
    let rule = SeccompRule::new(vec![level.unwrap()]).unwrap();
    let rules = [libc::SYS_setsockopt, libc::SYS_getsockopt].map(|call| (call, vec![rule.clone()]));
    let refusal = SeccompAction::Errno(libc::ENOPROTOOPT as u32);
    let architecture = std::env::consts::ARCH;
    let filter =
        SeccompFilter::new(rules.into(), SeccompAction::Allow, refusal, architecture.try_into().unwrap());
    seccompiler::apply_filter(&seccompiler::BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

on_both_backends!(
    fn the_same_datagrams_arrive_with_each_offload_on_off_and_refused(backend: Backend) {
        let on = UdpOptions::new;
        let off = || UdpOptions::new().offload(false);
        let normal_loop = build_loop(backend);
        let no_offload_loop = build_loop(backend);
        call_on_loop(&no_offload_loop, refuse_udp_options);
        for (address, refused) in [
            (ANY_PORT, on().configure_socket(disable_checksums)),
            ("[::1]:0", on().configure_socket(set_small_mtu)),
        ] {
            let servers = [
                RecordingServer::new(&normal_loop, address, on()),
                RecordingServer::new(&normal_loop, address, off()),
                call_on_loop(&no_offload_loop, move || {
                    RecordingServer::new(&local::event_loop().unwrap(), address, on())
                }),
            ];
            for server in &servers {
                for (sender, options) in [
                    (&normal_loop, on()),
                    (&normal_loop, off()),
                    (&normal_loop, refused.clone()),
                    (&no_offload_loop, on()),
                ] {
                    for sent in (0..4)
                        .map(make_mixed_datagrams)
                        .chain([make_numbered_datagrams(130), vec![vec![7; 1472]; 46]])
                    {
                        send_all(sender, options.clone(), server.address, &sent);
                        assert!(
                            into_payloads(server.receive_datagrams(sent.len())) == sent,
                            "{options:?} to {}",
                            server.address
                        );
                    }
                }
            }
        }
    }

    fn consecutive_datagrams_are_coalesced_only_if_gso_can_segment_them(backend: Backend) {
        let event_loop = build_loop(backend);
        let (peer, to) = bind_gro_socket();
        let assert_send_lengths = |options, lengths: &[usize], expected: &[usize]| {
            send_all(
                &event_loop,
                options,
                to,
                &Vec::from_iter(lengths.iter().map(|&length| vec![0; length])),
            );
            assert_eq!(Vec::from_iter(expected.iter().map(|_| receive(&peer).len())), expected);
        };
        assert_send_lengths(UdpOptions::new(), &[10, 10, 3, 3, 3, 0, 0, 5, 6, 6], &[23, 6, 0, 0, 5, 12]);
        assert_send_lengths(UdpOptions::new(), &[1; 130], &[64, 64, 2]);
        assert_send_lengths(UdpOptions::new(), &[1200; 60], &[54 * 1200, 6 * 1200]);
        assert_send_lengths(UdpOptions::new().offload(false), &[10; 3], &[10; 3]);
    }

    fn coalescing_resumes_after_a_gso_failure(backend: Backend) {
        let event_loop = build_loop(backend);
        let (peer, to) = bind_gro_socket();
        let (_sink, sink_address) = bind_gro_socket();
        send_from_new_socket(
            &event_loop,
            "[::]:0",
            UdpOptions::new().configure_socket(bind_to_loopback),
            move |socket| {
                let set_no_check =
                    |on| socket.with_socket(|raw| set_option(raw, libc::SOL_SOCKET, libc::SO_NO_CHECK, on));
                set_no_check(1).unwrap();
                (0..2).for_each(|_| socket.send_to(b"ab", to).unwrap());
                socket.flush();
                set_no_check(0).unwrap();
                (0..1024).for_each(|_| socket.send_to(b"", sink_address).unwrap());
                socket.flush();
                (0..2).for_each(|_| socket.send_to(b"cd", to).unwrap());
            },
        );
        assert_eq!([(); 3].map(|()| receive(&peer)), [&b"ab"[..], b"ab", b"cdcd"]);
    }

    fn gro_is_enabled_only_on_non_adopted_sockets_without_timestamps(backend: Backend) {
        let event_loop = build_loop(backend);
        let uses_gro = |adopted: bool, options: UdpOptions| {
            let socket = call_on_loop(&event_loop, move || {
                let handler = DatagramRecorder(channel().0);
                let socket = match adopted {
                    true => local::bind_udp_with(bind_std_udp(ANY_PORT).0, options, handler),
                    false => local::bind_udp_with(ANY_PORT, options, handler),
                };
                socket.as_ref().unwrap().pause_reading();
                UdpSocket::from(socket.unwrap().with_socket(Socket::try_clone).unwrap())
            });
            socket.set_nonblocking(false).unwrap();
            send_all(
                &event_loop,
                UdpOptions::new(),
                socket.local_addr().unwrap(),
                &make_numbered_datagrams(2),
            );
            receive(&socket).len() == 4
        };
        assert!(uses_gro(false, UdpOptions::new()));
        assert!(!uses_gro(true, UdpOptions::new()));
        assert!(!uses_gro(false, UdpOptions::new().timestamps(true)));
        assert!(!uses_gro(false, UdpOptions::new().offload(false)));
    }

    fn max_datagram_applies_to_each_segment_of_a_gro_message(backend: Backend) {
        let event_loop = build_loop(backend);
        let server = RecordingServer::new(&event_loop, ANY_PORT, UdpOptions::new().max_datagram(3));
        send_all(&event_loop, UdpOptions::new(), server.address, &["first", "other", "ok"].map(Vec::from));
        let received = Vec::from_iter(
            server.receive_datagrams(3).into_iter().map(|received| (received.data, received.full_length)),
        );
        assert_eq!(received, [("fir".into(), 5), ("oth".into(), 5), ("ok".into(), 2)]);
    }

    fn a_flood_of_gro_messages_is_spread_over_turns(backend: Backend) {
        let event_loop = build_loop(backend);
        let sent = make_numbered_datagrams(2000);
        let server = RecordingServer::new(&event_loop, ANY_PORT, UdpOptions::new());
        send_all(&event_loop, UdpOptions::new(), server.address, &sent);
        let received = server.receive_datagrams(sent.len());
        // The number of datagrams per time slice depends on the machine's speed.
        let max_per_turn = received.chunk_by(|a, b| a.turn == b.turn).map(<[_]>::len).max();
        assert!(max_per_turn < Some(sent.len()), "{max_per_turn:?} in one turn");
        assert_eq!(into_payloads(received), sent);
    }

    fn a_pause_takes_effect_inside_a_gro_message(backend: Backend) {
        let event_loop = build_loop(backend);
        let sent = ["first", "pause", "third", "", "last"].map(Vec::from);
        let server = RecordingServer::new(&event_loop, ANY_PORT, UdpOptions::new());
        send_all(&event_loop, UdpOptions::new(), server.address, &sent);
        assert_eq!(into_payloads(server.receive_datagrams(2)), sent[..2]);
        assert_no_spin(&event_loop);
        assert!(server.received.try_recv().is_err());
        call_on_loop(&event_loop, || local::state::<OnceCell<Udp>>().get().unwrap().resume_reading());
        assert_eq!(into_payloads(server.receive_datagrams(3)), sent[2..]);
    }

    fn gro_messages_that_arrived_before_a_shutdown_are_delivered(backend: Backend) {
        let event_loop = build_loop(backend);
        let sent = make_numbered_datagrams(3000);
        let server = RecordingServer::new(&event_loop, ANY_PORT, UdpOptions::new());
        let to = server.address;
        let datagrams = sent.clone();
        send_from_new_socket(&event_loop, ANY_PORT, UdpOptions::new(), move |socket| {
            datagrams.iter().for_each(|data| socket.send_to(data, to).unwrap());
            socket.flush();
            local::event_loop().unwrap().shutdown_now();
        });
        assert_eq!(into_payloads(server.receive_datagrams(sent.len())), sent);
    }

    fn each_datagram_keeps_its_own_ecn_mark(backend: Backend) {
        let event_loop = build_loop(backend);
        let marks = [Ecn::Ect0, Ecn::Ect0, Ecn::Ce, Ecn::NotEct, Ecn::Ect1, Ecn::Ect1];
        let options = || UdpOptions::new().configure_socket(bind_to_loopback);
        for (bound, from, to) in [
            (ANY_PORT, ANY_PORT, "127.0.0.1"),
            ("[::1]:0", "[::1]:0", "::1"),
            ("[::]:0", "[::]:0", "::ffff:127.0.0.1"),
        ] {
            let server = RecordingServer::new(&event_loop, bound, options());
            let to = SocketAddr::new(to.parse().unwrap(), server.address.port());
            send_from_new_socket(&event_loop, from, options(), move |socket| {
                for mark in marks {
                    socket.set_ecn(mark);
                    socket.send_to(b"same", to).unwrap();
                }
            });
            for (received, mark) in server.receive_datagrams(marks.len()).iter().zip(marks) {
                assert_eq!((received.ecn, received.to, received.received_at), (mark, to, None));
            }
        }
    }

    fn a_wildcard_socket_reports_the_destination_of_each_datagram(backend: Backend) {
        const GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 70, 4);
        let event_loop = build_loop(backend);
        let options = UdpOptions::new()
            .configure_socket(bind_to_loopback)
            .join_multicast_v4(GROUP, Ipv4Addr::LOCALHOST);
        let server = RecordingServer::new(&event_loop, "0.0.0.0:0", options);
        let destinations = [[127, 0, 0, 2], [127, 0, 0, 3], GROUP.octets(), [127, 255, 255, 255]];
        let options = UdpOptions::new().configure_socket(|socket| {
            socket.set_broadcast(true).and(socket.set_multicast_ttl_v4(0))?;
            socket.set_multicast_if_v4(&Ipv4Addr::LOCALHOST)
        });
        for to in destinations.map(|ip| SocketAddr::from((ip, server.address.port()))) {
            send_all(&event_loop, options.clone(), to, &make_numbered_datagrams(3));
            let received = server.receive_datagrams(3);
            assert!(received.iter().all(|received| received.to == to), "{received:?}");
            assert_eq!(into_payloads(received), make_numbered_datagrams(3));
        }
    }

    fn the_timestamp_is_the_arrival_time_and_not_the_delivery_time(backend: Backend) {
        let event_loop = build_loop(backend);
        let server = RecordingServer::new(&event_loop, ANY_PORT, UdpOptions::new().timestamps(true));
        let client = connect_udp_client(server.address);
        // The kernel enables receive timestamps asynchronously, and until then takes them at the `recvmsg`
        // call.
        wait_until("a datagram is timestamped on arrival", || {
            let block_guard = block_loop(&event_loop);
            let before = SystemTime::now();
            client.send(b"when?").unwrap();
            let after = SystemTime::now();
            drop(block_guard);
            (before..=after).contains(&server.receive_datagrams(1)[0].received_at.unwrap())
        });
    }
);
