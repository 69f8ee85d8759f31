//! The methods that the feature `async` adds to the core's types.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use super::block_on::block_on_loop;
use super::join::JoinHandle;
use super::listener::{make_stream_factory, make_stream_handler, start_tokio};
use super::runtime::Runtime;
use super::spawn::{spawn_on, spawn_unbounded};
use super::stream::Stream;
use super::tokio_runtime::GroupRuntimes;
use crate::net::Attachment;
use crate::testing::{Peer, TestLoop};
use crate::{
    Builder, Conn, Endpoint, Error, EventLoop, EventLoopGroup, Handler, LocalLoop, Options, Rejected, Server,
};

impl<T> Builder<T> {
    /// Has the loops' futures use the tokio runtime of `handle`, instead of one on each loop's thread.
    ///
    /// `tokio::spawn` and tokio's timers and sockets then run on that runtime's threads, so a stalled loop
    /// delays no shared pool, and a heavy task delays no loop. Those tasks cannot use a loop's streams.
    /// The runtime must be running, and must outlive the loops.
    pub fn tokio_runtime(self, handle: tokio::runtime::Handle) -> Self {
        *self
            .group_state::<GroupRuntimes>()
            .supplied
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner) = Some(handle);
        self
    }
}

impl EventLoop {
    /// Runs `future` on this loop. Any thread may call it.
    ///
    /// Each poll is an ordinary task, in the queue's order. A full queue refuses only the first.
    ///
    /// # Errors
    /// See [refusals](Self#refusals).
    pub fn spawn<F>(&self, future: F) -> Result<JoinHandle<F::Output>, Rejected<F>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        spawn_on(&self.into(), future)
    }
}

impl EventLoopGroup {
    /// Like [`listen`](Self::listen), but runs the future `serve(stream)` for each connection, on
    /// that connection's loop. The future need not be `Send`. Its error resets the connection, and is
    /// logged at the debug level.
    ///
    /// # Errors
    /// If the address is malformed or cannot be bound, or the group is shutting down.
    pub fn listen_async<E: Endpoint, F: Future<Output = io::Result<()>> + 'static>(
        &self,
        endpoint: E,
        serve: impl Fn(Stream) -> F + Send + Sync + 'static,
    ) -> Result<Server<E::Address>, Error> {
        self.listen_async_with(endpoint, Options::new(), serve)
    }

    /// [`listen_async`](Self::listen_async) with options, as for [`Stream::connect_with`].
    ///
    /// # Errors
    /// As for [`listen_async`](Self::listen_async), and if the options contradict each other.
    pub fn listen_async_with<E: Endpoint, F: Future<Output = io::Result<()>> + 'static>(
        &self,
        endpoint: E,
        options: Options,
        serve: impl Fn(Stream) -> F + Send + Sync + 'static,
    ) -> Result<Server<E::Address>, Error> {
        let server = self.listen_with(endpoint, options.task_owned(), make_stream_factory(serve))?;
        self.loops().iter().for_each(start_tokio);
        Ok(server)
    }
}

impl EventLoop {
    /// [`EventLoopGroup::listen_async`] on this loop alone.
    ///
    /// # Errors
    /// If the address is malformed or cannot be bound, or the loop is shutting down.
    pub fn listen_async<E: Endpoint, F: Future<Output = io::Result<()>> + 'static>(
        &self,
        endpoint: E,
        serve: impl Fn(Stream) -> F + Send + Sync + 'static,
    ) -> Result<Server<E::Address>, Error> {
        self.listen_async_with(endpoint, Options::new(), serve)
    }

    /// [`listen_async`](Self::listen_async) with options, as for [`Stream::connect_with`].
    ///
    /// # Errors
    /// As for [`listen_async`](Self::listen_async), and if the options contradict each other.
    pub fn listen_async_with<E: Endpoint, F: Future<Output = io::Result<()>> + 'static>(
        &self,
        endpoint: E,
        options: Options,
        serve: impl Fn(Stream) -> F + Send + Sync + 'static,
    ) -> Result<Server<E::Address>, Error> {
        let server = self.listen_with(endpoint, options.task_owned(), make_stream_factory(serve))?;
        start_tokio(self);
        Ok(server)
    }
}

impl LocalLoop {
    /// Runs turns until `future` is ready, and then until the kernel has accepted the output of the loop's
    /// streams. It need be neither `Send` nor `'static`, and is polled between turns. Tasks that it
    /// spawns stay on the loop, and one that is in the middle of a write is not waited for.
    ///
    /// # Errors
    /// If the loop terminates or fails first, or if that output is lost or is not taken within 9 s.
    pub fn block_on<F: Future>(&mut self, future: F) -> Result<F::Output, Error> {
        block_on_loop(self, future)
    }
}

impl TestLoop {
    /// Gives `serve` a stream, as [`listen_async`](crate::EventLoopGroup::listen_async) would, and returns
    /// the client's end.
    ///
    /// # Panics
    /// As for [`accept`](Self::accept).
    #[track_caller]
    pub fn accept_async<F: Future<Output = io::Result<()>> + 'static>(
        &self,
        serve: impl FnOnce(Stream) -> F + 'static,
    ) -> Peer {
        self.accept_async_with(Options::new(), serve)
    }

    /// [`accept_async`](Self::accept_async) with options.
    ///
    /// # Panics
    /// As for [`accept_with`](Self::accept_with).
    #[track_caller]
    pub fn accept_async_with<F: Future<Output = io::Result<()>> + 'static>(
        &self,
        options: Options,
        serve: impl FnOnce(Stream) -> F + 'static,
    ) -> Peer {
        self.accept_with(options.task_owned(), make_stream_handler(serve))
    }
}

struct CancelOnClose(JoinHandle);

impl Attachment for CancelOnClose {
    fn is_spent(&self) -> bool {
        self.0.is_finished()
    }
}

impl Drop for CancelOnClose {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Conn<'_> {
    /// Runs `future` on this loop, and then `then` with its value. Neither need be `Send`.
    ///
    /// Meanwhile the connection stays open as for [`defer`](Self::defer). If it closes anyway, the
    /// future is dropped. A panic in the future resets it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use ringloop::{Conn, Handler};
    /// # async fn look_up(key: Vec<u8>) -> Vec<u8> { key }
    /// struct Lookup;
    ///
    /// impl Handler for Lookup {
    ///     fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
    ///         conn.pause_reading(); // so that replies keep their order
    ///         conn.spawn(look_up(data.to_vec()), |_: &mut Self, conn, value| {
    ///             conn.write(&value);
    ///             conn.resume_reading();
    ///         });
    ///         data.len()
    ///     }
    /// }
    /// ```
    #[track_caller]
    pub fn spawn<H: Handler, F: Future + 'static>(
        &mut self,
        future: F,
        then: impl FnOnce(&mut H, &mut Conn<'_>, F::Output) + 'static,
    ) {
        // The value bypasses the reply, which would require it to be `Send`.
        let value = Rc::new(Cell::new(None));
        let taken = value.clone();
        let reply = self.defer(move |handler, conn, ()| {
            then(handler, conn, taken.take().expect("the value is stored before the reply is sent"));
        });
        let task = CancelOnClose(spawn_unbounded(async move {
            let output = future.await;
            Runtime::in_task().classify_dropped_streams(&output);
            value.set(Some(output));
            reply.send(());
        }));
        if !self.get(|state| state.has_notified_close()) {
            self.with(|conn| conn.attach(Box::new(task)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use crate::EventLoop;
    use crate::asynchronous::{AsyncReadExt, Listener, Stream, sleep, spawn_local, yield_now};

    /// Every task, timer and socket holds its loop's `Remote`, so one that leaked would keep that.
    #[test]
    fn nothing_outlives_a_loop_that_ends_with_tasks_waiting() {
        let mut event_loop = EventLoop::builder().build_local().unwrap();
        let remote = Arc::downgrade(event_loop.handle().remote());
        let leave_tasks_waiting = async {
            let mut listener = Listener::bind("127.0.0.1:0").unwrap();
            let mut stream = Stream::connect(listener.local_addr()).await.unwrap();
            let peer = listener.accept().await.unwrap();
            let sleeper = spawn_local(sleep(Duration::MAX)).unwrap();
            spawn_local(async move { (sleeper.await, peer) }).unwrap();
            spawn_local(async move { (stream.read_u8().await, sleep(Duration::MAX).await) }).unwrap();
            spawn_local(async move { listener.accept().await }).unwrap();
            yield_now().await;
        };
        event_loop.block_on(leave_tasks_waiting).unwrap();
        event_loop.handle().shutdown_now();
        drop(event_loop);
        assert_eq!(remote.strong_count(), 0);
    }
}
