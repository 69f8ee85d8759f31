//! Access from one connection to another: `ConnId`, loop-local state and links.

use std::cell::RefCell;
use std::io::Write;
use std::net::TcpStream;

use ringloop::{Conn, ConnId, Handler, local};

use super::manual_loop::*;

/// Links an accepted connection to `sink` and forwards its input there.
fn accept_forwarder(manual: &ManualLoop, sink: &RecordingHandler) -> (RecordingHandler, TcpStream) {
    let target = sink.id();
    let source = RecordingHandler::with_data_hook(move |_, data| {
        target.write(data);
        data.len()
    });
    let client = manual.accept(with_small_send_buffer(Options::new()), &source);
    assert!(source.with(|conn| conn.link(target)));
    (source, client)
}

fn is_paused(recorder: &RecordingHandler) -> bool {
    recorder.with(|conn| conn.is_paused())
}

on_both_backends!(
    fn handlers_of_one_loop_share_state_and_those_of_another_do_not(backend: Backend) {
        #[derive(Default)]
        struct MemberList(RefCell<Vec<ConnId>>);

        struct Member;

        impl Handler for Member {
            fn on_open(&mut self, conn: &mut Conn<'_>) {
                local::state::<MemberList>().0.borrow_mut().push(conn.id());
                conn.write(b">");
            }

            fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
                local::state::<MemberList>().0.borrow().iter().for_each(|member| _ = member.write(data));
                data.len()
            }
        }

        let group = build_group(backend, 2);
        let server = group.listen(ANY_PORT, || Member).unwrap();
        let clients = [(); 4].map(|()| connect(server.local_addr()));
        clients.iter().for_each(|client| assert_eq!(read_exactly(client, 1), b">"));
        assert_echoes(&clients[0], b"even");
        assert_echoes(&clients[1], b"odd");
        assert_eq!(exchange(&clients[2], b""), b"even");
        assert_eq!(exchange(&clients[3], b""), b"odd");
    }

    fn a_stale_id_does_not_address_the_connection_that_reuses_its_slot(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let first = RecordingHandler::new();
        let second = RecordingHandler::new();
        drop(manual.accept(Options::new(), &first));
        manual.run_until_closed(&first);
        let client = manual.accept(Options::new(), &second);
        assert_ne!(first.id(), second.id());
        assert!(!first.id().write(b"for the first"));
        assert_eq!(first.id().with(|conn| conn.abort()), None);
        assert!(!second.with(|conn| conn.link(first.id())));
        assert_eq!(manual.with_peer(|| exchange(&client, b"")), b"");
    }

    fn an_id_does_nothing_on_another_loop_or_thread(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let other = build_loop(backend);
        let client = manual.accept(Options::new(), &recorder);
        let id = recorder.id();
        manual.with_peer(|| {
            // This connection has the same slot on its own loop.
            let other_client = connect(other.listen(ANY_PORT, || Echo).unwrap().local_addr());
            assert_echoes(&other_client, b"open");
            assert!(!id.write(b"from a thread"));
            assert!(!other.submit(move || id.write(b"from a loop")).unwrap().join().unwrap());
            assert_eq!([exchange(&other_client, b""), exchange(&client, b"")], [b"", b""]);
        });
    }

    fn aborting_another_connection_calls_its_on_close_after_the_current_callback(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let aborted = RecordingHandler::new();
        let _client = manual.accept(Options::new(), &aborted);
        let target = aborted.clone();
        let aborter = RecordingHandler::new().on(Open, move |_| {
            target.with(|conn| conn.abort());
            target.record_marker("callback returned");
        });
        let _other = manual.accept(Options::new(), &aborter);
        manual.run_until_closed(&aborted);
        assert_eq!(aborted.events(), [Open, Marker("callback returned"), Closed("aborted")]);
    }

    fn an_unwritable_connection_pauses_its_linked_connection_until_it_drains(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let sink = RecordingHandler::new();
        let reader = manual.accept(with_small_send_buffer(Options::new()), &sink);
        let (source, writer) = accept_forwarder(&manual, &sink);
        let written = manual.write_until_paused(&writer);
        manual.run_until_idle();
        assert_eq!([&source, &sink].map(is_paused), [true, false]);
        assert!(manual.metrics().queued_output < 2 * MIB as u64);
        assert!(manual.with_peer(|| read_exactly(&reader, written)) == vec![7; written]);
    }

    fn linking_to_an_unwritable_connection_pauses_reads_and_relinking_resumes_them(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let full = RecordingHandler::new();
        let empty = RecordingHandler::new();
        let _clients = (
            manual.accept_with_full_send_queue(Options::new(), &full),
            manual.accept(Options::new(), &empty),
        );
        let (source, _writer) = accept_forwarder(&manual, &full);
        manual.run_until_idle();
        assert_eq!([&source, &full].map(is_paused), [true, false]);
        source.with(|conn| conn.link(empty.id()));
        manual.run_until_idle();
        assert_eq!([&source, &full].map(is_paused), [false, true]);
    }

    fn closing_an_unwritable_linked_connection_resumes_reads(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let sink = RecordingHandler::new();
        let (reader, _) = manual.accept_with_full_send_queue(Options::new(), &sink);
        let (source, mut writer) = accept_forwarder(&manual, &sink);
        manual.run_until("the source is paused", || is_paused(&source));
        writer.write_all(b"held").unwrap();
        reset(reader);
        manual.run_until_consumed(&source, b"held");
    }

    fn after_its_linked_connection_closes_a_connection_pauses_for_its_own_send_queue(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let sink = RecordingHandler::new();
        let reader = manual.accept(Options::new(), &sink);
        let (source, _writer) = accept_forwarder(&manual, &sink);
        drop(reader);
        manual.run_until_closed(&sink);
        source.id().write(&vec![0; OVERFLOW_LEN]);
        assert!(is_paused(&source));
    }
);
