//! Unix stream sockets and their files.

use std::fs;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use ringloop::{CloseReason, ErrorKind, local};
use tempfile::TempDir;

use super::manual_loop::*;

fn make_socket_path() -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("server.sock");
    (directory, path)
}

fn connect_unix(path: &Path) -> UnixStream {
    let client = UnixStream::connect(path).unwrap();
    client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    client
}

on_both_backends!(
    fn an_outbound_and_an_accepted_connection_exchange_a_large_stream(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (_directory, path) = make_socket_path();
        assert_eq!(manual.listen(&path, || Echo).unwrap().local_addr(), path);
        let data = random_bytes(1, 8 * MIB);
        local::connect(&path, recorder.clone()).unwrap().write(&data);
        manual.run_until_event(&recorder, Open);
        assert_eq!(recorder.with(|conn| conn.peer_addr()).unwrap_err().kind(), io::ErrorKind::Unsupported);
        recorder.with(|conn| conn.shutdown_write());
        assert!(matches!(manual.run_until_closed(&recorder), CloseReason::Peer));
        assert!(recorder.consumed() == data);
    }

    fn data_that_arrives_with_eof_is_echoed_before_eof(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (_directory, path) = make_socket_path();
        manual.listen(&path, || Echo).unwrap();
        for length in [1, 4096, 40_000] {
            let mut client = connect_unix(&path);
            let data = random_bytes(1, length);
            client.write_all(&data).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
            assert_eq!(manual.with_peer(|| read_to_end(&client)), data);
        }
    }

    fn a_stale_file_is_replaced_and_a_live_one_is_not(backend: Backend) {
        let group = build_group(backend, 1);
        let (_directory, path) = make_socket_path();
        drop(UnixListener::bind(&path).unwrap());
        group.listen(&path, || Echo).unwrap();
        assert_eq!(group.listen(&path, || Echo).unwrap_err().kind(), ErrorKind::Io(io::ErrorKind::AddrInUse));
        assert_echoes(connect_unix(&path), b"alive");
    }

    fn a_file_that_is_not_a_socket_is_not_removed(backend: Backend) {
        let group = build_group(backend, 1);
        let (_directory, path) = make_socket_path();
        fs::write(&path, "precious").unwrap();
        let error = group.listen(&path, || Echo).unwrap_err();
        assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
        assert_eq!(fs::read(&path).unwrap(), b"precious");
    }

    fn the_file_is_removed_when_the_listener_closes_or_its_group_terminates(backend: Backend) {
        let group = build_group(backend, 2);
        let (_directory, path) = make_socket_path();
        group.listen(&path, || Echo).unwrap().close();
        assert!(!path.exists());
        group.listen(&path, || Echo).unwrap();
        assert!(path.exists());
        drop(group);
        assert!(!path.exists());
    }

    fn a_successors_file_outlives_the_old_listener(backend: Backend) {
        let group = build_group(backend, 1);
        let (directory, path) = make_socket_path();
        let old = group.listen(&path, || Echo).unwrap();
        let staged = directory.path().join("next.sock");
        group.listen(&staged, || Echo).unwrap();
        fs::rename(&staged, &path).unwrap();
        old.close();
        assert_echoes(connect_unix(&path), b"new");
    }

    fn an_adopted_listener_is_served_and_keeps_its_file(backend: Backend) {
        let group = build_group(backend, 1);
        let (_directory, path) = make_socket_path();
        let server = group.listen(UnixListener::bind(&path).unwrap(), || Echo).unwrap();
        assert_echoes(connect_unix(&server.local_addr()), b"adopted");
        server.close();
        assert!(path.exists());
    }

    fn connects_that_cannot_succeed_fail_with_the_cause_and_the_path(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (directory, stale) = make_socket_path();
        drop(UnixListener::bind(&stale).unwrap());
        for (path, kind) in [
            (stale, io::ErrorKind::ConnectionRefused),
            (directory.path().join("missing"), io::ErrorKind::NotFound),
            (directory.path().join("long".repeat(30)), io::ErrorKind::InvalidInput),
        ] {
            let recorder = RecordingHandler::new();
            local::connect(&path, recorder.clone()).unwrap();
            let CloseReason::ConnectFailed(error) = manual.run_until_closed(&recorder) else {
                panic!("expected ConnectFailed for {path:?}")
            };
            assert_eq!(error.kind(), kind);
            assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
        }
    }

    fn a_connect_to_a_full_backlog_waits_until_accepted_or_timed_out(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (_directory, path) = make_socket_path();
        let server = manual.listen_with(&path, Options::new().backlog(0), || Echo).unwrap();
        server.pause();
        manual.run_until_idle();
        let _waiting = connect_unix(&path);
        let default_timeout_conn = RecordingHandler::new();
        let short_timeout_conn = RecordingHandler::new();
        local::connect(&path, default_timeout_conn.clone()).unwrap().write(b"at last");
        local::connect_with(
            &path,
            Options::new().connect_timeout(50 * MILLISECOND),
            short_timeout_conn.clone(),
        )
        .unwrap();
        let reason = manual.run_until_closed(&short_timeout_conn);
        assert!(
            matches!(&reason, CloseReason::ConnectFailed(error) if error.kind() == io::ErrorKind::TimedOut),
            "{reason}"
        );
        assert_eq!(default_timeout_conn.events(), []);
        server.resume();
        manual.run_until_consumed(&default_timeout_conn, b"at last");
    }
);
