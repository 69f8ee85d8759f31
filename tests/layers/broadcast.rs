//! All subscribers receive all messages in the same order, with bounded memory.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use crate::support::*;
use ringloop::socket2::{Domain, Socket, Type};
use ringloop::{
    Broadcast, BroadcastOptions, Bytes, CloseReason, Conn, EventLoopGroup, Framing, Handler, Options,
    Refusal, Server, SlowPolicy,
};

/// Subscribes to all `broadcasts` in `on_open`. Input lines are commands or messages for `broadcasts[0]`.
struct CommandSubscriber {
    broadcasts: Vec<Broadcast>,
    closes: Sender<CloseReason>,
}

impl Handler for CommandSubscriber {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.broadcasts.iter().for_each(|broadcast| assert!(broadcast.subscribe(conn)));
        conn.write(b"+");
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let broadcast = &self.broadcasts[0];
        let mut lines = Framing::lines(64 * KIB).frames(data);
        while let Some(line) = lines.next(conn) {
            let reply = match line {
                b"join" => format!("{} ", broadcast.subscribe(conn)),
                b"leave" => format!("{} ", broadcast.unsubscribe(conn)),
                b"dropped" => format!("{:?}", broadcast.dropped_for(conn)),
                message => {
                    broadcast.publish_from(conn, message.to_vec());
                    continue;
                }
            };
            conn.write(reply.as_bytes());
        }
        lines.consumed()
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        self.closes.send(reason).ok();
    }
}

/// Uses a small socket send buffer, so that a stalled subscriber's send queue grows quickly.
fn start_server(group: &EventLoopGroup, broadcasts: &[&Broadcast]) -> (Server, Receiver<CloseReason>) {
    let (closes, closed) = channel();
    let broadcasts: Vec<_> = broadcasts.iter().map(|&broadcast| broadcast.clone()).collect();
    let options = Options::new().configure_socket(|socket| socket.set_send_buffer_size(8 * KIB));
    let factory = move || CommandSubscriber { broadcasts: broadcasts.clone(), closes: closes.clone() };
    (group.listen_with(ANY_PORT, options, factory).unwrap(), closed)
}

fn connect_subscriber(server: &Server) -> TcpStream {
    let client = connect(server.local_addr());
    assert_eq!(read_exactly(&client, 1), b"+");
    client
}

fn connect_small_buffer_subscriber(server: &Server) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(4 * KIB).and(socket.set_read_timeout(Some(TEST_TIMEOUT))).unwrap();
    socket.connect(&server.local_addr().into()).unwrap();
    assert_eq!(read_exactly(&socket, 1), b"+");
    socket.into()
}

/// Returns once every loop has run the tasks that are queued now.
fn wait_for_queued_tasks(group: &EventLoopGroup) {
    group.submit_to_each(|_| ()).unwrap().into_iter().for_each(|task| task.join().unwrap());
}

#[track_caller]
fn assert_reads(client: &TcpStream, expected: &str) {
    assert_eq!(String::from_utf8_lossy(&read_exactly(client, expected.len())), expected);
}

on_both_backends!(
    fn all_subscribers_see_one_order_that_preserves_each_publishers_order(backend: Backend) {
        let group = build_group(backend, 2);
        let broadcast = Broadcast::new();
        let (server, _) = start_server(&group, &[&broadcast]);
        let clients = [(); 4].map(|()| connect_subscriber(&server));
        thread::scope(|scope| {
            for publisher in 0..3 {
                let publish = |message: [u8; 2]| broadcast.publish_when_room(message.to_vec()).unwrap();
                scope.spawn(move || (0..=255).for_each(|number| assert_eq!(publish([publisher, number]), 4)));
            }
        });
        let streams = clients.map(|client| read_exactly(client, 3 * 256 * 2));
        assert!(streams.iter().all(|stream| *stream == streams[0]));
        for publisher in 0..3 {
            let published = streams[0].chunks(2).filter(|message| message[0] == publisher);
            assert!(published.map(|message| message[1]).eq(0..=255));
        }
    }

    fn order_is_preserved_across_broadcasts(backend: Backend) {
        let group = build_group(backend, 1);
        let left = Broadcast::new();
        let right = Broadcast::new();
        let client = connect_subscriber(&start_server(&group, &[&left, &right]).0);
        let block_guard = block_loop(group.next());
        for (broadcast, message) in [(&left, "a"), (&right, "b"), (&left, "c"), (&right, "d")] {
            broadcast.publish(message).unwrap();
        }
        drop(block_guard);
        assert_reads(&client, "abcd");
    }

    fn a_large_payload_is_shared_and_then_released(backend: Backend) {
        let group = build_group(backend, 2);
        let broadcast = Broadcast::new();
        let (server, _) = start_server(&group, &[&broadcast]);
        let clients = [(); 3].map(|()| connect_subscriber(&server));
        let payload = Arc::<[u8]>::from(random_bytes(1, 1024 * KIB));
        broadcast.publish(Bytes::from_owner(payload.clone())).unwrap();
        wait_for_queued_tasks(&group);
        assert_eq!(Arc::strong_count(&payload), 2, "the send queues must share one reference to the payload");
        clients.iter().for_each(|client| assert!(read_exactly(client, payload.len()) == *payload));
        wait_until("the payload is released", || Arc::strong_count(&payload) == 1);
    }

    fn subscriber_receives_only_messages_between_subscribe_and_unsubscribe(backend: Backend) {
        let group = build_group(backend, 1);
        let broadcast = Broadcast::new();
        let (server, _) = start_server(&group, &[&broadcast]);
        let mut client = connect_subscriber(&server);
        let other_client = connect_subscriber(&server);
        client.write_all(b"join\nleave\nleave\nearly\njoin\nlate\n").unwrap();
        assert_reads(&client, "false true false true late");
        assert_reads(&other_client, "earlylate");
    }

    fn subscriptions_end_with_their_connections(backend: Backend) {
        let group = build_group(backend, 2);
        let broadcast = Broadcast::new();
        let (server, closed) = start_server(&group, &[&broadcast]);
        let mut rejoining = connect_subscriber(&server);
        let other_client = connect_subscriber(&server);
        rejoining.write_all(&b"leave\njoin\n".repeat(20)).unwrap();
        assert_reads(&rejoining, &"true ".repeat(40));
        assert_eq!(broadcast.subscribers(), 2);
        for (client, remaining) in [(rejoining, 1), (other_client, 0)] {
            drop(client);
            receive_event(&closed);
            assert_eq!((broadcast.subscribers(), broadcast.publish("").unwrap()), (remaining, remaining));
        }
    }

    fn one_stalled_subscriber_does_not_delay_999_others(backend: Backend) {
        raise_open_files_limit();
        let broadcast = Broadcast::with_options(BroadcastOptions::new().max_backlog(16 * KIB));
        let group = build_group(backend, 2);
        let (server, closed) = start_server(&group, &[&broadcast]);
        let mut stalled = connect_small_buffer_subscriber(&server);
        let others: Vec<_> = (0..999).map(|_| connect_subscriber(&server)).collect();
        for round in 0..16 {
            // `publish` never fails, and all other subscribers read each message before the next is
            // published.
            let message = random_bytes(round, 4 * KIB);
            broadcast.publish(message.clone()).unwrap();
            others.iter().for_each(|client| assert!(read_exactly(client, message.len()) == message));
        }
        assert!(matches!(receive_event(&closed), CloseReason::SlowSubscriber(limit) if limit == 16 * KIB));
        assert_eq!(stalled.read_to_end(&mut Vec::new()).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(broadcast.subscribers(), 999);
    }

    fn stalled_subscriber_is_closed_at_the_default_limit_of_8_mib(backend: Backend) {
        let group = build_group(backend, 1);
        let broadcast = Broadcast::new();
        let (server, closed) = start_server(&group, &[&broadcast]);
        let _stalled = connect_small_buffer_subscriber(&server);
        let message = Bytes::from(vec![0; 1024 * KIB]);
        (0..10).for_each(|_| _ = broadcast.publish_when_room(message.clone()).unwrap());
        assert!(matches!(receive_event(&closed), CloseReason::SlowSubscriber(limit) if limit == 8192 * KIB));
    }

    fn drop_messages_policy_drops_and_counts_complete_messages(backend: Backend) {
        let options = BroadcastOptions::new().slow_policy(SlowPolicy::DropMessages).max_backlog(16 * KIB);
        let group = build_group(backend, 1);
        let broadcast = Broadcast::with_options(options);
        let mut client = connect_small_buffer_subscriber(&start_server(&group, &[&broadcast]).0);
        (0..200).for_each(|number| _ = broadcast.publish_when_room(vec![number; 1000]).unwrap());
        wait_for_queued_tasks(&group);
        assert!(group.metrics().queued_output <= 17 * KIB as u64);
        let dropped = broadcast.dropped() as usize;
        assert!(dropped > 100, "only {dropped} were dropped");
        let stream = read_exactly(&client, (200 - dropped) * 1000);
        assert!(stream.chunks(1000).all(|message| *message == [message[0]; 1000]) && stream.is_sorted());
        client.write_all(b"dropped\nrecovered\n").unwrap();
        assert_reads(&client, &format!("Some({dropped})recovered"));
    }

    fn publish_fails_and_publish_when_room_blocks_at_max_pending(backend: Backend) {
        let group = build_group(backend, 2);
        let broadcast = Broadcast::new();
        let client = connect_subscriber(&start_server(&group, &[&broadcast]).0);
        let block_guard = block_loop(&group.loops()[0]);
        let accepted = (0..10_000).take_while(|_| broadcast.publish(vec![0; KIB]).is_ok()).count();
        let refused = broadcast.publish("refused").unwrap_err();
        assert_eq!((refused.reason(), refused.into_inner()), (Refusal::Full, "refused".into()));
        let on_loop = broadcast.clone();
        let on_thread = broadcast.clone();
        let blocked = group.loops()[1].submit(move || on_loop.publish_when_room("refused")).unwrap();
        assert_eq!(blocked.join().unwrap().unwrap_err().reason(), Refusal::WouldBlock);
        let waiter = thread::spawn(move || on_thread.publish_when_room("last").unwrap());
        drop(block_guard);
        assert!((512..=1024).contains(&accepted), "{accepted} KiB were pending");
        assert!(read_exactly(&client, accepted * KIB) == vec![0; accepted * KIB]);
        assert_reads(&client, "last");
        assert_eq!(waiter.join().unwrap(), 1);
    }

    fn publishing_connection_is_paused_at_max_pending_without_loss(backend: Backend) {
        let broadcast = Broadcast::with_options(BroadcastOptions::new().max_pending(16 * KIB));
        let listening = build_group(backend, 1);
        let publishing = build_group(backend, 1);
        let listener = connect_subscriber(&start_server(&listening, &[&broadcast]).0);
        let mut publisher = connect_subscriber(&start_server(&publishing, &[&broadcast]).0);
        publisher.write_all(b"leave\n").unwrap();
        assert_reads(&publisher, "true ");
        let lines: String = (0..500).map(|number| format!("{number:01000}\n")).collect();
        thread::scope(|scope| {
            let block_guard = block_loop(listening.next());
            scope.spawn(|| (&publisher).write_all(lines.as_bytes()).unwrap());
            wait_until("the publisher's reads are paused", || publishing.metrics().pauses > 0);
            assert!(listening.next().pending_tasks() <= 16);
            drop(block_guard);
            assert_reads(&listener, &lines.replace('\n', ""));
        });
    }

    fn messages_published_before_a_shutdown_are_delivered(backend: Backend) {
        let group = build_group(backend, 1);
        let broadcast = Broadcast::new();
        let client = connect_subscriber(&start_server(&group, &[&broadcast]).0);
        let block_guard = block_loop(group.next());
        (0..1000).for_each(|_| _ = broadcast.publish("m").unwrap());
        group.shutdown_gracefully(std::time::Duration::ZERO, TEST_TIMEOUT).unwrap();
        drop(block_guard);
        assert_eq!(read_to_end(client).len(), 1000);
    }

    fn messages_published_before_a_subscribers_eof_are_delivered(backend: Backend) {
        let group = build_group(backend, 1);
        let broadcast = Broadcast::new();
        let client = connect_subscriber(&start_server(&group, &[&broadcast]).0);
        assert_eq!(exchange(&client, &b"m\n".repeat(5000)).len(), 5000);
    }
);
