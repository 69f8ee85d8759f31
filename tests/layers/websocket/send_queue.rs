//! A WebSocket whose peer reads slowly.

use std::time::Duration;

use ringloop::{Broadcast, Bytes, Idle, IdleKind, Message};

use super::*;
use crate::support::{KIB, MIB};

const PERIOD: Duration = Duration::from_secs(5);

/// Detects dead peers with the ping pattern from docs/websocket.md.
struct Pinger;

impl Handler for Pinger {
    fn on_message(&mut self, _: &mut Conn<'_>, _: Message<'_>) {}

    fn on_idle(&mut self, conn: &mut Conn<'_>, idle: Idle) {
        if idle.first { _ = conn.websocket_ping() } else { conn.abort() }
    }
}

#[test]
fn idle_ping_keeps_a_peer_that_drains_the_send_queue_and_aborts_a_stalled_one() {
    for side in SIDES {
        let test = TestLoop::new();
        let options = Options::new().idle(IdleKind::Read, PERIOD).pause_above(usize::MAX);
        let peer = side.open(&test, options, Pinger);
        peer.stall();
        peer.id().with(|conn| conn.write_message(&vec![7; MIB]));
        for _ in 0..20 {
            peer.allow(KIB);
            test.advance(PERIOD);
        }
        assert!(peer.close_reason().is_none());
        test.advance(PERIOD);
        assert!(peer.saw_reset());
    }
}

#[test]
fn slow_subscriber_is_paused_only_when_its_own_replies_exceed_pause_above() {
    let test = TestLoop::new();
    let broadcast = Broadcast::new();
    let client = open_server(&test, MessageEcho);
    client.id().with(|conn| broadcast.subscribe(conn));
    client.stall();
    let is_paused = || client.id().with(|conn| conn.is_paused()).unwrap();
    for _ in 0..100 {
        broadcast.publish(vec![7; 16 * KIB]).unwrap();
        client.send(encode_final_frame(TEXT, "small"));
        assert!(!is_paused());
    }
    client.send(encode_final_frame(BINARY, vec![7; 64 * KIB]));
    assert!(is_paused());
    client.allow(256 * KIB);
    assert!(!is_paused());
}

#[test]
fn writes_between_flushes_form_one_message_for_any_size_and_send_queue_length() {
    let batches: [&[usize]; 5] = [&[3], &[10; 10_000], &[4, 40_000, 4], &[300 * KIB, 2000, 300 * KIB], &[3]];
    for (is_stalled, flushes_explicitly) in [(false, false), (false, true), (true, false), (true, true)] {
        let test = TestLoop::new();
        let client = open_server(&test, MessageEcho);
        if is_stalled {
            client.stall();
        }
        for lengths in batches {
            client.id().with(|conn| {
                for (index, &length) in lengths.iter().enumerate() {
                    let data = Bytes::from(vec![7; length]);
                    assert!(if index % 2 == 0 { conn.write(&data) } else { conn.write_shared(data) });
                }
                if flushes_explicitly {
                    conn.flush();
                }
            });
            if !flushes_explicitly {
                test.settle();
            }
        }
        client.resume();
        let lengths: Vec<_> = parse_frames(&client.read()).iter().map(|(_, payload)| payload.len()).collect();
        assert_eq!(
            lengths,
            batches.map(|lengths| lengths.iter().sum::<usize>()),
            "{is_stalled} {flushes_explicitly}"
        );
    }
}
