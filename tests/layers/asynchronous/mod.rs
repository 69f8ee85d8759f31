//! Futures, timers and sockets of the `async` feature.

mod cancellation;
mod close;
mod conn_task;
mod delivery;
mod ecosystem;
mod misuse;
mod shutdown;
mod streams;
mod tasks;
mod time;
mod udp;
mod with_tokio;

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::support::*;
use ringloop::asynchronous::{AsyncBufReadExt, AsyncWriteExt, Listener, Stream, sleep, timeout};
use ringloop::{Backend, Metrics, local};

/// Runs `future` on a new loop on this thread. Panics after `3 * TEST_TIMEOUT`.
fn run_on_loop<T>(backend: Backend, future: impl Future<Output = T>) -> T {
    let mut event_loop = loop_builder(backend).build_local().unwrap();
    assert_eq!(event_loop.handle().backend(), backend);
    let result = event_loop.block_on(timeout(3 * TEST_TIMEOUT, future));
    event_loop.handle().shutdown_now();
    result.unwrap().unwrap()
}

/// Returns the client and server ends of a new connection.
async fn connect_pair() -> (Stream, Stream) {
    let mut listener = Listener::bind(ANY_PORT).unwrap();
    (Stream::connect(listener.local_addr()).await.unwrap(), listener.accept().await.unwrap())
}

async fn echo(mut stream: Stream) -> io::Result<()> {
    let (reader, writer) = stream.split_mut();
    while let data @ [_, ..] = reader.fill_buf().await? {
        let written = writer.write(data).await?;
        reader.consume(written);
    }
    Ok(())
}

fn metrics() -> Metrics {
    local::event_loop().unwrap().metrics()
}

/// Polls `condition` every millisecond, for state changes that have no notification.
async fn poll_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(1)).await;
    }
}

/// Sends the current thread's ID when dropped.
#[derive(Debug)]
struct DropNotifier(Sender<ThreadId>);

fn drop_notifier() -> (DropNotifier, Receiver<ThreadId>) {
    let (sender, receiver) = channel();
    (DropNotifier(sender), receiver)
}

impl Drop for DropNotifier {
    fn drop(&mut self) {
        let _ = self.0.send(thread::current().id());
    }
}

async fn poll_once<F: Future>(future: F) -> Option<F::Output> {
    futures_util::future::poll_immediate(future).await
}
