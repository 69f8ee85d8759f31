//! The two ways to get accepted streams: a task for each on a group, or `accept` on one loop.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Context, Poll};
use std::{fmt, io};

use pin_project_lite::pin_project;

use super::bridge::Bridge;
use super::budget::poll_budgeted;
use super::runtime::{Runtime, wrong_thread_error};
use super::spawn::spawn_detached;
use super::stream::Stream;
use super::stream_id::StreamId;
use super::waiter::WakerCell;
use crate::extension::LoopRef;
use crate::{ConnId, Endpoint, Error, EventLoop, Options, Refusal, Server, local};

/// While this many streams wait for `accept`, further clients stay in the listen backlog.
const ACCEPT_AHEAD: usize = 64;

/// A factory of handlers that give their connections to `serve`.
pub(super) fn make_stream_factory<F: Future<Output = io::Result<()>> + 'static>(
    serve: impl Fn(Stream) -> F + Send + Sync + 'static,
) -> impl Fn() -> Bridge + Send + Sync + 'static {
    let serve = Arc::new(serve);
    move || {
        let serve = serve.clone();
        make_stream_handler(move |stream| serve(stream))
    }
}

/// Starts a listening loop's runtime now, since no descriptor may be free when its first client arrives.
pub(super) fn start_tokio(event_loop: &EventLoop) {
    LoopRef::from(event_loop).post(|| _ = Runtime::in_task().tokio());
}

/// The handler that gives its connection to `serve`, as a stream.
pub(super) fn make_stream_handler<F: Future<Output = io::Result<()>> + 'static>(
    serve: impl FnOnce(Stream) -> F + 'static,
) -> Bridge {
    Bridge::accepted(move |id: StreamId| {
        let stage = TaskStage::New { start: Some((serve, Stream::new(id).claim())) };
        spawn_detached(StreamTask { conn: id.conn, stage });
    })
}

pin_project! {
    /// The task of an accepted stream. An `async` block would reserve space for its captures until it ends.
    struct StreamTask<S, F> {
        conn: ConnId,
        #[pin]
        stage: TaskStage<S, F>,
    }
}

pin_project! {
    #[project = TaskStageMut]
    enum TaskStage<S, F> {
        New { start: Option<(S, Stream)> },
        Running { #[pin] future: F },
    }
}

impl<S: FnOnce(Stream) -> F, F: Future<Output = io::Result<()>>> Future for StreamTask<S, F> {
    type Output = io::Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            match this.stage.as_mut().project() {
                TaskStageMut::New { start } => {
                    let (serve, stream) = start.take().expect("a task starts once");
                    this.stage.set(TaskStage::Running { future: serve(stream) });
                }
                TaskStageMut::Running { future } => {
                    let log = |error: &_| log::debug!("the task of {:?} failed: {error}", this.conn);
                    return future.poll(context).map(|outcome| outcome.inspect_err(log));
                }
            }
        }
    }
}

/// A listening TCP or Unix socket on one loop. Dropping it stops listening, and resets the clients
/// that have not been accepted.
///
/// `A` is the type of its address, as for [`Server`].
pub struct Listener<A: Clone + Send + 'static = SocketAddr> {
    address: A,
    owner: LoopRef,
    queue: Arc<Mutex<AcceptQueue<A>>>,
}

/// Streams that wait to be accepted. Only their loop locks it.
struct AcceptQueue<A> {
    /// `None` only while the socket is being bound.
    server: Option<Server<A>>,
    streams: VecDeque<Stream>,
    acceptor: WakerCell,
    is_paused: bool,
}

impl<A: Clone> AcceptQueue<A> {
    fn receive(queue: &Weak<Mutex<Self>>, stream: Stream) {
        let Some(queue) = queue.upgrade() else { return };
        let mut queue = queue.lock().unwrap_or_else(PoisonError::into_inner);
        queue.streams.push_back(stream);
        queue.update_pause();
        let acceptor = queue.acceptor.take();
        drop(queue);
        acceptor.wake();
    }

    fn update_pause(&mut self) {
        let is_full = self.streams.len() >= if self.is_paused { ACCEPT_AHEAD / 2 } else { ACCEPT_AHEAD };
        if std::mem::replace(&mut self.is_paused, is_full) != is_full {
            self.server.iter().for_each(if is_full { Server::pause } else { Server::resume });
        }
    }
}

impl<A: Clone + Send + 'static> Listener<A> {
    /// Binds `endpoint` on this thread's loop. A host name is resolved by this call, which blocks
    /// for that.
    ///
    /// # Errors
    /// If the address is malformed or cannot be bound, the loop is shutting down, or this thread
    /// runs none.
    pub fn bind(endpoint: impl Endpoint<Address = A>) -> Result<Self, Error> {
        Self::bind_with(endpoint, Options::new())
    }

    /// [`bind`](Self::bind) with options, as for [`Stream::connect_with`].
    ///
    /// # Errors
    /// As for [`bind`](Self::bind), and if the options contradict each other.
    pub fn bind_with(endpoint: impl Endpoint<Address = A>, options: Options) -> Result<Self, Error> {
        let owner = Runtime::current()?.owner.clone();
        let queue = AcceptQueue {
            server: None,
            streams: VecDeque::new(),
            acceptor: WakerCell::default(),
            is_paused: false,
        };
        let queue = Arc::new(Mutex::new(queue));
        let weak = Arc::downgrade(&queue);
        let factory = move || {
            let queue = weak.clone();
            Bridge::accepted(move |id| AcceptQueue::receive(&queue, Stream::new(id)))
        };
        let event_loop = local::event_loop().ok_or(Refusal::NotOnLoop)?;
        let server = event_loop.listen_with(endpoint, options.task_owned(), factory)?;
        let address = server.local_addr();
        queue.lock().unwrap_or_else(PoisonError::into_inner).server = Some(server);
        Ok(Self { address, owner, queue })
    }

    /// The address that it is bound to, with the port that the kernel picked for port 0.
    pub fn local_addr(&self) -> A {
        self.address.clone()
    }

    /// Waits for the next client. Running out of descriptors is not an error: clients wait until
    /// some are free. During a shutdown it returns only clients that the loop has already accepted,
    /// and they are reset if they are not accepted within a second.
    ///
    /// # Errors
    /// If it is polled away from the listener's loop.
    ///
    /// # Cancel safety
    /// Dropping the future loses no client. The next call gets it.
    pub async fn accept(&mut self) -> io::Result<Stream> {
        poll_fn(|context| self.poll_accept(context)).await
    }

    /// [`accept`](Self::accept) for a hand-written future.
    pub fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Stream>> {
        if !self.owner.is_current() {
            return Poll::Ready(Err(wrong_thread_error(&self.owner)));
        }
        poll_budgeted(context, |context| {
            let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(stream) = queue.streams.pop_front() else {
                let _replaced = queue.acceptor.register(context.waker());
                drop(queue);
                return Poll::Pending;
            };
            queue.update_pause();
            Poll::Ready(Ok(stream.claim()))
        })
    }
}

impl<A: Clone + Send + 'static> Drop for Listener<A> {
    fn drop(&mut self) {
        let queue = self.queue.clone();
        self.owner.run_or_post(move || {
            let server = queue.lock().unwrap_or_else(PoisonError::into_inner).server.take();
            if let Some(server) = server {
                server.close();
            }
        });
    }
}

impl<A: Clone + Send + fmt::Debug> fmt::Debug for Listener<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}
