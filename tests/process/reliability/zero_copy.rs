//! `sendfile` and `splice` are used, have a fallback when denied, and raise no SIGPIPE.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::thread;

use ringloop::{Conn, EventLoopGroup, FileSource, Handler, Options, local};
use rustix::io::Errno;

use super::process::*;
use crate::support::*;

const SYS_CACHESTAT: i64 = 451;
const FILE_LEN: usize = 4 * MIB;

struct Proxy(SocketAddr);

impl Handler for Proxy {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        conn.relay(local::connect(self.0, NoopHandler).unwrap());
    }
}

/// Connects through a proxy to a server that sends `contents` from an immutable file for each byte that it
/// receives.
fn connect_through_proxy(group: &EventLoopGroup, contents: &[u8]) -> TcpStream {
    let file = FileSource::immutable(create_temp_file(contents));
    let download = move || {
        let file = file.clone();
        on_data(move |conn, data| data.iter().for_each(|_| _ = conn.write_file(file.clone(), ..)))
    };
    // After an injected error the socket still works, so only this timeout ends its connection.
    let options = Options::new().close_timeout(500 * MILLISECOND);
    let server = group.listen_with(ANY_PORT, options, download).unwrap().local_addr();
    connect(group.listen(ANY_PORT, move || Proxy(server)).unwrap().local_addr())
}

on_both_backends!(
    fn the_same_bytes_arrive_whichever_call_is_denied(backend: Backend) {
        run_in_child(|| {
            let contents = random_bytes(1, FILE_LEN);
            let calls =
                [libc::SYS_sendfile, SYS_CACHESTAT, libc::SYS_preadv2, libc::SYS_splice, libc::SYS_pipe2];
            for (call, errno) in calls.into_iter().zip([Errno::PERM, Errno::NOSYS].into_iter().cycle()) {
                let download = || {
                    deny_syscall(call, errno);
                    assert!(
                        exchange(&connect_through_proxy(&build_group(backend, 1), &contents), b"?")
                            == contents,
                        "{call}"
                    );
                };
                thread::scope(|scope| _ = scope.spawn(download));
            }
        });
    }

    fn a_cached_immutable_file_and_bulk_relay_data_are_not_copied(backend: Backend) {
        run_in_child(|| {
            let group = build_group(backend, 1);
            let contents = random_bytes(1, FILE_LEN);
            // The filter fails `call` with `ECONNRESET`, so a failed download shows that the call is made.
            let fails_with = |call| {
                let group = EventLoopGroup::builder().backend(backend).loops(1).build().unwrap();
                call_on_loop(group.next(), move || deny_syscall(call, Errno::CONNRESET));
                let mut client = connect_through_proxy(&group, &contents);
                client.write_all(b"?").unwrap();
                client.read_exact(&mut vec![0; FILE_LEN]).is_err()
            };
            assert!(exchange(&connect_through_proxy(&group, &contents), b"?") == contents);
            assert!(fails_with(libc::SYS_splice));
            let release = rustix::system::uname().release().to_string_lossy().into_owned();
            let version: Vec<u32> = release.split('.').map_while(|part| part.parse().ok()).take(2).collect();
            // Kernels before 6.5 have no `cachestat`.
            assert_eq!(fails_with(libc::SYS_sendfile), version >= vec![6, 5]);
        });
    }

    fn a_peer_that_closes_during_a_transfer_raises_no_sigpipe(backend: Backend) {
        run_in_child(|| {
            signal_hook::flag::register_conditional_default(libc::SIGPIPE, std::sync::Arc::new(true.into()))
                .unwrap();
            let group = build_group(backend, 2);
            let contents = random_bytes(1, FILE_LEN);
            for round in 0..20 {
                let mut client = connect_through_proxy(&group, &contents);
                // A reset that follows the peer's FIN is reported as `EPIPE`.
                client.write_all(b"????????").and(client.shutdown(Shutdown::Write)).unwrap();
                read_exactly(&client, MIB + round * 50_000);
            }
            wait_until("all connections have closed", || group.metrics().connections == 0);
        });
    }
);
