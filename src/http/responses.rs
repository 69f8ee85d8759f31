//! A connection's responses in progress, and the body chunks that hyper holds.

use std::cell::{Cell, RefCell};
use std::io::IoSlice;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use arrayvec::ArrayVec;
use hyper::body::{Body, Buf, Frame, Incoming, SizeHint};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Version};
use pin_project_lite::pin_project;

use super::axum_support::BoxResponse;
use super::memory::{ChunkKey, HyperMemory, PendingRequest};
use super::task::poll_with_origin;
use crate::extension::LoopRef;

pub(super) struct Responses {
    owner: LoopRef,
    /// Responses whose body has not ended, HTTP/2 chunks that have not been sent, and HTTP/2 tunnels, whose end
    /// hyper does not show.
    in_progress: Cell<usize>,
    pub memory: RefCell<HyperMemory>,
    /// Whether an HTTP/2 response has ended since hyper's connection, which sends its last frames, was polled.
    pub has_queued_frames: Cell<bool>,
    /// Whether each HTTP/1 response is to be the last.
    pub is_stopping: Cell<bool>,
    /// Whether an HTTP/1 response has switched protocols or opened a tunnel.
    pub has_accepted_upgrade: Cell<bool>,
}

impl Responses {
    pub fn new(owner: LoopRef) -> Rc<Self> {
        Rc::new(Self {
            owner,
            in_progress: Cell::new(0),
            memory: RefCell::default(),
            has_queued_frames: Cell::new(false),
            is_stopping: Cell::new(false),
            has_accepted_upgrade: Cell::new(false),
        })
    }

    pub fn owner(&self) -> &LoopRef {
        &self.owner
    }

    pub fn is_any_in_progress(&self) -> bool {
        self.in_progress.get() > 0
    }
}

/// Counts one response until its body ends or it is dropped.
pub(super) struct ResponseGuard {
    responses: Rc<Responses>,
    name: ArrayVec<u8, { LoopRef::MAX_REQUEST_NAME }>,
    is_http2: bool,
    is_connect: bool,
    has_ended: bool,
    /// Set over HTTP/2, until the service has answered.
    pending: Option<PendingRequest>,
}

impl ResponseGuard {
    pub fn new(responses: &Rc<Responses>, request: &Request<Incoming>, stream_window: usize) -> Self {
        responses.in_progress.update(|count| count + 1);
        // The query is left out, since it often holds secrets.
        let mut name = ArrayVec::new();
        for part in [request.method().as_str(), " ", request.uri().path()] {
            _ = name.try_extend_from_slice(&part.as_bytes()[..part.len().min(name.remaining_capacity())]);
        }
        let (is_http2, is_connect) =
            (request.version() == Version::HTTP_2, request.method() == Method::CONNECT);
        let pending = is_http2.then(|| responses.memory.borrow_mut().add_request(request, stream_window));
        Self { responses: responses.clone(), name, is_http2, is_connect, has_ended: false, pending }
    }

    /// Runs one `poll` of the service's future or of the body.
    #[inline]
    pub fn poll_service<T>(&self, poll: impl FnOnce() -> T) -> T {
        self.responses.owner.set_stall_request(&self.name);
        poll_with_origin(false, poll)
    }

    /// The service has answered with `response`.
    fn into_response<B>(mut self, mut response: Response<B>) -> Response<CountedBody<B>> {
        self.end_request();
        let is_tunnel = self.is_connect && response.status().is_success();
        if self.is_http2 && is_tunnel {
            self.responses.in_progress.update(|count| count + 1);
        }
        let is_upgrade = is_tunnel || response.status() == StatusCode::SWITCHING_PROTOCOLS;
        self.responses.has_accepted_upgrade.set(is_upgrade && !self.is_http2);
        if self.responses.is_stopping.get() && !self.is_http2 && !is_upgrade {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response.map(|body| CountedBody { body, response: self })
    }

    fn count<D: Buf + 'static>(&self, data: D) -> Chunk<D> {
        let key = self.responses.memory.borrow_mut().add_chunk(&data);
        self.responses.in_progress.update(|count| count + usize::from(self.is_http2));
        Chunk { _guard: ChunkGuard { responses: self.responses.clone(), key, is_http2: self.is_http2 }, data }
    }

    fn end_request(&mut self) {
        if let Some(pending) = self.pending.take() {
            self.responses.memory.borrow_mut().remove_request(pending);
        }
    }

    fn end(&mut self) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.responses.in_progress.update(|count| count - 1);
            self.responses.has_queued_frames.set(self.is_http2);
        }
    }
}

impl Drop for ResponseGuard {
    fn drop(&mut self) {
        self.end_request();
        self.end();
    }
}

/// Counts one chunk until it is dropped.
struct ChunkGuard {
    responses: Rc<Responses>,
    key: ChunkKey,
    is_http2: bool,
}

impl Drop for ChunkGuard {
    fn drop(&mut self) {
        self.responses.in_progress.update(|count| count - usize::from(self.is_http2));
        self.responses.memory.borrow_mut().remove_chunk(self.key);
    }
}

pin_project! {
    /// The service's future.
    #[project = ServiceFutureMut]
    pub(super) enum ServiceFuture<F, B> {
        Plain { #[pin] future: F },
        /// The request's body has a timeout.
        Timed { future: BoxResponse<B> },
    }
}

pin_project! {
    /// hyper moves this for each request, and an `async` block would also reserve space for the request.
    pub(super) struct ResponseFuture<F, B> {
        #[pin]
        reply: ServiceFuture<F, B>,
        response: Option<ResponseGuard>,
        was_polled: bool,
    }
}

impl<F, B> ResponseFuture<F, B> {
    pub fn new(reply: ServiceFuture<F, B>, response: ResponseGuard) -> Self {
        Self { reply, response: Some(response), was_polled: false }
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F, B> {
    type Output = Result<Response<CountedBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let poll = || match this.reply.project() {
            ServiceFutureMut::Plain { future } => future.poll(context),
            ServiceFutureMut::Timed { future } => future.as_mut().poll(context).map(Ok),
        };
        let response = this.response.as_ref().expect("it was polled after its end");
        if std::mem::replace(this.was_polled, true) {
            response.responses.memory.borrow_mut().has_service_progress = true;
        }
        let reply = ready!(response.poll_service(poll));
        let response = this.response.take().expect("it has just been used");
        Poll::Ready(reply.map(|reply| response.into_response(reply)))
    }
}

pin_project! {
    pub(super) struct CountedBody<B> {
        #[pin]
        body: B,
        response: ResponseGuard,
    }
}

impl<B: Body<Data: 'static>> Body for CountedBody<B> {
    type Data = Chunk<B::Data>;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, B::Error>>> {
        let mut this = self.project();
        this.response.responses.memory.borrow_mut().has_service_progress = true;
        let frame = this.response.poll_service(|| this.body.as_mut().poll_frame(context));
        if matches!(frame, Poll::Ready(None))
            || (matches!(frame, Poll::Ready(Some(Ok(_)))) && this.body.is_end_stream())
        {
            this.response.end();
        }
        frame.map_ok(|frame| frame.map_data(|data| this.response.count(data)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

pub(super) struct Chunk<D> {
    // First, since a reservation must not outlive its payload.
    _guard: ChunkGuard,
    data: D,
}

impl<D: Buf> Buf for Chunk<D> {
    fn remaining(&self) -> usize {
        self.data.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.data.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.data.chunks_vectored(slices)
    }

    fn advance(&mut self, count: usize) {
        self.data.advance(count);
    }
}
