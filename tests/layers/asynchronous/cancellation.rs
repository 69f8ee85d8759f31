//! Dropping a read, an accept or a connect loses no byte and leaks no descriptor.

use std::collections::HashSet;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use ringloop::Options;
use ringloop::asynchronous::{AsyncReadExt, yield_now};

use super::*;

/// Records the sockets created with its options. A process-wide descriptor count would include other tests'
/// descriptors.
#[derive(Clone, Default)]
struct SocketTracker(Arc<Mutex<HashSet<std::path::PathBuf>>>);

impl SocketTracker {
    fn record(&self, socket: &impl AsRawFd) -> io::Result<()> {
        self.0.lock().unwrap().insert(std::fs::read_link(format!("/proc/self/fd/{}", socket.as_raw_fd()))?);
        Ok(())
    }

    fn options(&self) -> Options {
        let sockets = self.clone();
        Options::new().configure_socket(move |socket| sockets.record(socket))
    }

    fn count_open(&self) -> usize {
        let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let recorded = self.0.lock().unwrap();
        open.filter(|entry| entry.path().read_link().is_ok_and(|target| recorded.contains(&target))).count()
    }
}

on_both_backends!(
    fn reads_cancelled_by_a_timeout_lose_no_bytes(backend: Backend) {
        const VALUE_COUNT: u32 = 1_000_000;
        run_on_loop(backend, async {
            let mut listener = Listener::bind(ANY_PORT).unwrap();
            let mut client = connect(listener.local_addr());
            let (timeout_sender, timeout_receiver) = channel();
            let sender = thread::spawn(move || {
                let bytes: Vec<u8> = (0..VALUE_COUNT).flat_map(u32::to_be_bytes).collect();
                // Each chunk ends inside a value, and is sent when a read times out, to race with the next
                // timeout.
                for chunk in bytes.chunks(1999) {
                    timeout_receiver.try_iter().count();
                    receive_event(&timeout_receiver);
                    client.write_all(chunk).unwrap();
                }
            });
            let mut stream = listener.accept().await.unwrap();
            let mut timeout_count = 0;
            for expected in 0..VALUE_COUNT {
                let mut value = [0; 4];
                let mut filled = 0;
                while filled < 4 {
                    match timeout(Duration::from_micros(50), stream.read(&mut value[filled..])).await {
                        Ok(Ok(length @ 1..)) => filled += length,
                        Ok(end) => panic!("{end:?} at value {expected}"),
                        Err(_) => {
                            timeout_count += 1;
                            _ = timeout_sender.send(());
                        }
                    }
                }
                assert_eq!(u32::from_be_bytes(value), expected);
            }
            assert!(timeout_count >= 2000);
            assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
            sender.join().unwrap();
        });
    }

    fn ten_thousand_cancelled_accepts_lose_no_client_and_leak_nothing(backend: Backend) {
        let sockets = SocketTracker::default();
        run_on_loop(backend, async {
            let mut listener = Listener::bind(ANY_PORT).unwrap();
            let mut balances = Vec::with_capacity(1000);
            for number in 0..1000 {
                for _ in 0..9 {
                    assert!(poll_once(listener.accept()).await.is_none());
                }
                // This accept future is dropped after its client has connected, and before it is polled
                // again.
                let address = listener.local_addr();
                let mut abandoned = Box::pin(listener.accept());
                assert!(poll_once(&mut abandoned).await.is_none());
                let mut client = Stream::connect(address).await.unwrap();
                client.write_u32(number).await.unwrap();
                yield_now().await;
                drop(abandoned);
                let mut accepted = listener.accept().await.unwrap();
                assert_eq!(accepted.read_u32().await.unwrap(), number);
                client.abort();
                balances.push(allocations::thread_live_bytes());
            }
            assert!(balances[999] - balances[100] < 16 << 10);
            poll_until(|| metrics().connections == 0).await;
            drop(listener);

            // Dropping the listener resets the clients that were never accepted.
            let listener = Listener::bind_with(ANY_PORT, sockets.options()).unwrap();
            let mut client = Stream::connect(listener.local_addr()).await.unwrap();
            poll_until(|| metrics().connections == 2).await;
            drop(listener);
            assert_eq!(client.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
            poll_until(|| metrics().connections == 0 && sockets.count_open() == 0).await;
        });
    }

    fn ten_thousand_cancelled_connects_leak_nothing(backend: Backend) {
        let group = build_group(backend, 1);
        let sockets = SocketTracker::default();
        let address = group.listen(ANY_PORT, || Echo).unwrap().local_addr();
        let cancel_connects = async |count, options: Options| {
            for round in 0..count {
                let mut connect = Box::pin(Stream::connect_with(address, options.clone()));
                assert!(poll_once(&mut connect).await.is_none());
                // It is dropped before it is submitted, while it is in flight, or after it has finished.
                for _ in 0..round % 4 {
                    yield_now().await;
                }
            }
            poll_until(|| metrics().connections == 0).await;
            yield_now().await;
            allocations::thread_live_bytes()
        };
        run_on_loop(backend, async {
            cancel_connects(10_000, sockets.options()).await;
            assert_eq!(sockets.0.lock().unwrap().len(), 10_000);
            poll_until(|| sockets.count_open() == 0).await;
            let before = cancel_connects(100, Options::new()).await;
            assert!(cancel_connects(2000, Options::new()).await - before < 16 << 10);
        });
        wait_until("the server has no connection", || group.metrics().connections == 0);
    }
);
