//! Sending files.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::{Arc, mpsc};

use ringloop::testing::TestLoop;
use ringloop::{CloseReason, Conn, FileSource, Handler, Options, local};
use rustix::fs::{Advice, fadvise};

use super::transport::*;
use crate::support::*;

/// Replies to a request with its file, and sends the `CloseReason` on the channel.
struct FileDownload(Arc<File>, mpsc::Sender<CloseReason>);

impl Handler for FileDownload {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write_file(self.0.clone(), ..).unwrap();
        conn.close();
        data.len()
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        self.1.send(reason).ok();
    }
}

on_both_backends!(
    fn files_and_other_writes_keep_their_order_whether_or_not_they_are_cached(backend: Backend) {
        let event_loop = build_loop(backend);
        let contents = random_bytes(1, 3 * MIB + 17);
        let ranges = [0..contents.len(), 5..5, 7..100, 4097..MIB, MIB..MIB + 40_000];
        let expected = ranges.clone().map(|range| [b"<", &contents[range], b">"].concat()).concat();
        let cases = [(true, true), (true, false), (false, true), (false, false)];
        for (&transport, (is_cached, is_immutable)) in
            TRANSPORTS.iter().flat_map(|transport| cases.map(|case| (transport, case)))
        {
            let file = create_temp_file(&contents);
            let ranges = ranges.clone();
            if !is_cached {
                file.sync_all().unwrap();
                fadvise(&file, 0, None, Advice::DontNeed).unwrap();
            }
            let file = if is_immutable { FileSource::immutable(file) } else { file.into() };
            let factory = move || {
                let file = file.clone();
                let ranges = ranges.clone();
                on_data(move |conn, _| {
                    for range in &ranges {
                        conn.write(b"<");
                        conn.write_file(file.clone(), range.start as u64..range.end as u64).unwrap();
                        conn.write(b">");
                    }
                    conn.close();
                })
            };
            let before = event_loop.metrics().bytes_sent;
            let mut client = transport.serve(&event_loop, Options::new().max_output(MIB), factory);
            client.write_all(b"?").unwrap();
            assert!(read_to_end(client) == expected, "is_cached: {is_cached}, is_immutable: {is_immutable}");
            wait_until("nothing is queued", || event_loop.metrics().queued_output == 0);
            assert!(event_loop.metrics().bytes_sent - before >= expected.len() as u64);
        }
    }

    fn a_file_that_shrinks_ends_in_a_reset(backend: Backend) {
        let event_loop = build_loop(backend);
        for &transport in TCP_TRANSPORTS {
            let file = create_temp_file(b"");
            let (sender, reasons) = mpsc::channel();
            file.set_len(256 * MIB as u64).unwrap();
            let served_file = file.clone();
            let factory = move || FileDownload(served_file.clone(), sender.clone());
            let mut client = transport.serve(&event_loop, Options::new(), factory);
            client.write_all(b"?").unwrap();
            read_exactly(&mut client, 1);
            file.set_len(10).unwrap();
            read_until_reset(client);
            let reason = receive_event(&reasons).to_string();
            assert!(reason.starts_with("the file shrank"), "{reason}");
        }
    }

    fn a_change_to_a_file_does_not_affect_the_bytes_that_were_sent(backend: Backend) {
        // Too long to be coalesced with other writes, and short enough for the socket buffers.
        let event_loop = build_loop(backend);
        let contents = random_bytes(1, 48 * KIB);
        // /dev/shm is a tmpfs, which may lack RWF_NOWAIT.
        for directory in [std::env::temp_dir(), "/dev/shm".into()] {
            for transport in [Transport::Tcp, Transport::Unix] {
                let file = Arc::new(tempfile::tempfile_in(&directory).unwrap());
                file.write_all_at(&contents, 0).unwrap();
                let served_file = file.clone();
                let (sender, reasons) = mpsc::channel();
                let factory = move || FileDownload(served_file.clone(), sender.clone());
                let mut client = transport.serve(&event_loop, Options::new(), factory);
                client.write_all(b"?").unwrap();
                // The kernel has the last byte when `on_close` is called.
                receive_event(&reasons);
                file.write_all_at(&[0; 20 * KIB], 0).unwrap();
                file.set_len(30 * KIB as u64 + 1).unwrap();
                assert!(read_to_end(client) == contents);
            }
        }
    }

    fn uncached_files_are_sent_although_the_blocking_pool_is_full(backend: Backend) {
        let event_loop = loop_builder(backend).blocking_pool(1, 1).build().unwrap();
        let try_spawn = || call_on_loop(&event_loop, || local::spawn_blocking(|| (), drop).is_ok());
        let (release, released) = mpsc::channel::<()>();
        let (started_tx, started_rx) = mpsc::channel();
        let occupy_thread = move || {
            started_tx.send(()).unwrap();
            released.recv()
        };
        call_on_loop(&event_loop, || local::spawn_blocking(occupy_thread, drop).unwrap());
        receive_event(&started_rx);
        let contents = random_bytes(1, 2 * MIB);
        let start_download = || {
            let file = create_temp_file(&contents);
            file.sync_all().unwrap();
            fadvise(&file, 0, None, Advice::DontNeed).unwrap();
            // Without readahead, no read with RWF_NOWAIT caches the next chunk.
            fadvise(&file, 0, None, Advice::Random).unwrap();
            let (queued_tx, queued_rx) = mpsc::channel();
            let factory = move || {
                let file = file.clone();
                let queued_tx = queued_tx.clone();
                on_data(move |conn, _| {
                    conn.write_file(file.clone(), ..).unwrap();
                    conn.close();
                    queued_tx.send(()).unwrap();
                })
            };
            let mut client = Transport::Tcp.serve(&event_loop, Options::new(), factory);
            client.write_all(b"?").unwrap();
            receive_event(&queued_rx);
            client
        };
        let mut clients = vec![start_download(), start_download()];
        assert!(try_spawn(), "file reads used the queue capacity of the program's jobs");
        assert!(!try_spawn());
        clients.extend([start_download(), start_download()]);
        assert_echoes(connect(event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr()), b"other client");
        drop(release);
        for client in clients {
            assert!(read_to_end(client) == contents);
        }
    }

    fn a_file_download_completes_despite_a_shutdown(backend: Backend) {
        let group = build_group(backend, 1);
        let contents = random_bytes(1, 8 * MIB);
        let file = create_temp_file(&contents);
        let server = group.listen(ANY_PORT, move || FileDownload(file.clone(), mpsc::channel().0)).unwrap();
        let mut client = connect(server.local_addr());
        client.write_all(b"?").unwrap();
        read_exactly(&client, 1);
        begin_shutdown(&group);
        assert!(read_to_end(client) == contents[1..]);
    }
);

#[test]
fn file_bytes_count_against_the_water_marks_and_only_the_file_count_against_max_output() {
    let test = TestLoop::new();
    let file = create_temp_file(&[7; 2 * MIB]);
    let peer = test.accept_with(Options::new().max_output(MIB), Echo);
    peer.stall();
    let write = || peer.id().with(|conn| conn.write_file(file.clone(), ..).is_ok()).unwrap();
    assert!(write() && write());
    test.settle();
    assert_eq!(
        peer.id().with(|conn| (conn.backlog(), conn.is_writable(), conn.is_paused())),
        Some((4 * MIB, false, true))
    );
    peer.resume();
    assert_eq!((peer.read().len(), peer.id().with(|conn| conn.is_writable())), (4 * MIB, Some(true)));
    assert_eq!((0..100).take_while(|_| write()).count(), 16);
    test.settle();
    assert_eq!(Arc::strong_count(&file), 1);
}

#[test]
fn an_out_of_bounds_range_or_a_non_regular_file_is_rejected_and_nothing_is_written() {
    let test = TestLoop::new();
    let file = create_temp_file(b"0123456789");
    let peer = test.accept(Echo);
    peer.id().with(|conn| {
        let error = conn.write_file(file.clone(), 5..=10).unwrap_err();
        assert_eq!(error.to_string(), "the range 5..11 is not within a file of 10 bytes");
        assert!(conn.write_file(file.clone(), 11..).is_err());
        assert!(conn.write_file(File::open(".").unwrap(), ..).unwrap_err().to_string().contains("regular"));
        conn.write_file(file.clone(), 8..).unwrap();
    });
    assert_eq!(peer.read(), "89");
}

#[test]
fn an_unreadable_file_fails_at_the_call_and_the_connection_stays_usable() {
    let test = TestLoop::new();
    let named_file = tempfile::NamedTempFile::new().unwrap();
    named_file.as_file().set_len(MIB as u64).unwrap();
    let open_with_flags = |flags| File::options().read(true).custom_flags(flags).open(&named_file);
    let mut cases = vec![
        ("write-only", File::options().append(true).open(&named_file).unwrap()),
        ("O_PATH", open_with_flags(libc::O_PATH).unwrap()),
        ("procfs", File::open("/proc/self/status").unwrap()),
    ];
    match open_with_flags(libc::O_DIRECT) {
        Ok(file) => cases.push(("O_DIRECT", file)),
        Err(error) => skip_even_in_ci(format_args!("the file system has no O_DIRECT: {error}")),
    }
    let peer = test.accept(Echo);
    for (cause, file) in cases {
        let error = peer.id().with(|conn| conn.write_file(file, ..)).unwrap().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(peer.ask(cause), cause);
    }
}
