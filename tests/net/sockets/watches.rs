//! Descriptor watches on a loop that also has connections.

use std::cell::Cell;
use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use ringloop::{Interest, Watch, local};

use super::manual_loop::*;

on_both_backends!(
    fn a_watch_that_changes_its_interest_and_flushes_is_never_called_with_nothing_to_read(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(Options::new(), &recorder);
        let (source, mut writer) = UnixStream::pair().unwrap();
        source.set_nonblocking(true).unwrap();
        let watch = Rc::new(Cell::new(None::<Watch>));
        let own_watch = watch.clone();
        let shared_recorder = recorder.clone();
        let callback = move |source: &mut UnixStream, _| {
            own_watch.get().unwrap().set_interest(Interest::READABLE);
            // A flush submits all pending SQEs.
            shared_recorder.with(|conn| {
                conn.write(b"event");
                conn.flush();
            });
            shared_recorder.record_marker(if source.read(&mut [0; 16]).is_ok() { "read" } else { "empty" });
            ControlFlow::Continue(())
        };
        watch.set(local::watch(source, Interest::READABLE, callback).ok());
        for _ in 0..2 {
            writer.write_all(b"x").unwrap();
            manual.run_until_idle();
        }
        assert_eq!(recorder.events(), [Open, Marker("read"), Marker("read")]);
    }
);
