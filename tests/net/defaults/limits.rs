//! `max_output` and `max_input` are enforced on every code path.

use ringloop::{Broadcast, BroadcastOptions, Bytes, ConnHandle, ConnId, Options, local};

use super::client::*;
use super::handlers::*;
use crate::net::sockets::recorder::RecordingHandler;
use crate::support::*;

const LIMIT: usize = 512 * KIB;
const CHUNK_LEN: usize = 8 * KIB;
/// The bytes that TLS encrypts ahead, with record overhead, plus the one write that `max_output` does not
/// count.
const OUTPUT_SLACK: usize = 200 * KIB + CHUNK_LEN;

fn make_chunk() -> Bytes {
    vec![0; CHUNK_LEN].into()
}

#[test]
fn max_output_applies_to_every_write_method() {
    type Write = fn(ConnId, &ConnHandle, &Broadcast) -> bool;
    let cases: [(_, Write); 6] = [
        ("by id", |id, _, _| id.write(&make_chunk())),
        ("shared", |id, _, _| id.with(|conn| conn.write_shared(make_chunk())) == Some(true)),
        ("by handle", |_, handle, _| handle.write(&make_chunk())),
        ("shared by handle", |_, handle, _| handle.write_shared(make_chunk())),
        ("by both", |id, handle, _| {
            handle.write(&make_chunk()[..CHUNK_LEN / 2]) && id.write(&make_chunk()[CHUNK_LEN / 2..])
        }),
        ("by broadcast", |_, _, broadcast| {
            broadcast.publish(make_chunk()).is_ok_and(|subscriber_count| subscriber_count > 0)
        }),
    ];
    for writes_per_turn in [1, 20] {
        for_each_case(&cases, |network, write| {
            let broadcast = Broadcast::with_options(BroadcastOptions::new().max_backlog(usize::MAX));
            let client = connect_served_client(network);
            let handle = client.with_handler(|_: &mut RequestHandler, conn| {
                let handle = conn.handle();
                conn.set_options(Options::new().max_output(LIMIT)).unwrap();
                broadcast.subscribe(conn);
                handle
            });
            client.stall();
            let mut accepted = 0;
            while write(client.id(), &handle, &broadcast) {
                accepted += CHUNK_LEN;
                assert!(accepted <= LIMIT + OUTPUT_SLACK + writes_per_turn * CHUNK_LEN);
                if (accepted / CHUNK_LEN).is_multiple_of(writes_per_turn) {
                    network.settle();
                }
            }
            network.settle();
            assert!(accepted >= LIMIT, "only {accepted} bytes were accepted");
            assert_eq!(
                (client.stream_state(), client.close_reason_name()),
                (StreamState::Reset, "output_limit")
            );
            assert_eq!(network.handle().metrics().queued_output, 0);
        });
    }
}

#[test]
fn max_output_applies_before_the_connect() {
    for_each_case(&[("by id", false), ("by handle", true)], |network, uses_handle| {
        let id = local::connect_with("server.test:1", Options::new().max_output(LIMIT), Echo).unwrap();
        let server = network.dialled("server.test:1");
        let handle = id.with(|conn| conn.handle()).unwrap();
        let write = |_: &usize| {
            network.settle();
            if uses_handle { handle.write(&make_chunk()) } else { id.write(&make_chunk()) }
        };
        let accepted = (0..1000).take_while(write).count() * CHUNK_LEN;
        assert!((LIMIT..=LIMIT + 2 * CHUNK_LEN).contains(&accepted), "{accepted}");
        network.settle();
        assert_eq!(server.close_reason().unwrap().name(), "output_limit");
    });
}

#[test]
fn a_handler_that_never_consumes_is_closed_at_max_input_however_often_it_pauses() {
    let cases: [(_, fn(&mut ringloop::Conn<'_>)); 3] = [
        ("it waits", |_| {}),
        ("it pauses and resumes", |conn| {
            conn.pause_reading();
            conn.resume_reading();
        }),
        ("it resumes later", |conn| {
            conn.pause_reading();
            conn.schedule(MILLISECOND, |_: &mut RecordingHandler, conn| conn.resume_reading());
        }),
    ];
    for_each_case(&cases, |network, on_input| {
        let recorder = RecordingHandler::with_data_hook(move |conn, _| {
            on_input(conn);
            0
        });
        let client = network.connect_client_with(Options::new().max_input(LIMIT), recorder.clone());
        client.send(vec![0; 4 * LIMIT]);
        network.advance(SECOND);
        let largest = recorder.record().data_lengths.iter().copied().max().unwrap();
        assert!(largest <= 2 * LIMIT, "{largest} bytes were buffered");
        assert_eq!(client.close_reason_name(), "input_limit");
    });
}
