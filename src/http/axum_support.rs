//! What `axum::serve` does for a router, and what only axum's services allow.
//!
//! axum states both through its own types, which a bound on any tower service cannot name. So they are
//! recognised by downcasting.

use std::any::Any;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::middleware::AddExtension;
use axum::routing::MethodRouter;
use axum::{BoxError, Router};
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::service::Service;
use hyper::{Request, Response, Version};
use hyper_util::service::TowerToHyperService;
use tokio::time::{Instant, Sleep, sleep};

use super::limits::body_timeout_error;

/// Builds a router's layers once for the connection. Otherwise each request would rebuild them, and a
/// stateful one such as a rate limit would have no effect.
pub(super) fn build_layers(service: &mut dyn Any) {
    if let Some(router) = service.downcast_mut::<Router>() {
        *router = std::mem::take(router).with_state(());
    } else if let Some(router) = service.downcast_mut::<MethodRouter>() {
        *router = std::mem::take(router).with_state(());
    }
}

pub(super) type BoxResponse<B> = Pin<Box<dyn Future<Output = Response<B>>>>;

/// Calls `service` with a body that fails after `timeout` without data, or returns `None` and leaves `request`.
///
/// That is for an HTTP/2 body of known length, since one of unknown length may be an idle stream, and an HTTP/1
/// body is timed on its connection. It takes a router, since other services accept only hyper's own body.
pub(super) fn call_with_body_timeout<B: 'static>(
    service: &dyn Any,
    request: &mut Option<Request<Incoming>>,
    timeout: Duration,
) -> Option<BoxResponse<B>> {
    fn call<S, B: 'static>(
        service: &dyn Any,
        request: &mut Option<Request<Incoming>>,
        timeout: Duration,
    ) -> Option<BoxResponse<B>>
    where
        S: Service<Request<TimedBody>, Response = axum::response::Response, Error = std::convert::Infallible>
            + 'static,
    {
        let service = service.downcast_ref::<S>()?;
        let timer = Box::pin(sleep(timeout));
        let response =
            service.call(request.take()?.map(|body| TimedBody { body, timeout, timer, is_waiting: false }));
        let response: BoxResponse<axum::body::Body> =
            Box::pin(async { response.await.unwrap_or_else(|never| match never {}) });
        let response: Box<dyn Any> = Box::new(response);
        Some(*response.downcast().expect("a router's response has axum's body"))
    }

    let is_timed = request.as_ref().is_some_and(|request| {
        request.version() == Version::HTTP_2 && matches!(request.body().size_hint().exact(), Some(1..))
    });
    if !is_timed || timeout == Duration::MAX {
        return None;
    }
    type WithAddress = AddExtension<Router, ConnectInfo<SocketAddr>>;
    call::<TowerToHyperService<Router>, B>(service, request, timeout)
        .or_else(|| call::<TowerToHyperService<WithAddress>, B>(service, request, timeout))
}

/// Its timer is tokio's, since a body may be read on any thread.
struct TimedBody {
    body: Incoming,
    timeout: Duration,
    timer: Pin<Box<Sleep>>,
    is_waiting: bool,
}

impl Body for TimedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, timeout, timer, is_waiting } = &mut *self;
        if let Poll::Ready(frame) = Pin::new(body).poll_frame(context) {
            *is_waiting = false;
            return Poll::Ready(frame.map(|frame| frame.map_err(Into::into)));
        }
        if !std::mem::replace(is_waiting, true)
            && let Some(deadline) = Instant::now().checked_add(*timeout)
        {
            timer.as_mut().reset(deadline);
        }
        ready!(timer.as_mut().poll(context));
        Poll::Ready(Some(Err(body_timeout_error(*timeout).into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
