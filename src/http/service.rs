//! One bound for hyper's services and tower's, and for whatever makes one for each client.

use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::marker::PhantomData;
use std::net::SocketAddr;

use hyper::body::{Body, Incoming};
use hyper::service::Service;
use hyper::{Request, Response};
use hyper_util::service::TowerToHyperService;

use super::axum_support::build_layers;

pub(super) type BoxError = Box<dyn Error + Send + Sync>;

/// Anything that answers requests: a tower service such as an axum `Router`, or a hyper service such
/// as one from [`service_fn`](hyper::service::service_fn).
///
/// It is implemented for both, and the compiler infers `Kind`. Neither the futures nor the bodies
/// need be `Send`.
pub trait HttpService<Kind>: 'static {
    /// The body of a response.
    type Body: Body<Error: Into<BoxError>> + 'static;

    /// The same service in hyper's terms.
    type Hyper: Service<Request<Incoming>, Response = Response<Self::Body>, Error: Into<BoxError>> + 'static;

    /// Converts it.
    fn into_hyper(self) -> Self::Hyper;
}

#[derive(Debug)]
pub enum Hyper {}

#[derive(Debug)]
pub enum Tower {}

impl<S, B> HttpService<Hyper> for S
where
    S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>> + 'static,
    B: Body<Error: Into<BoxError>> + 'static,
{
    type Body = B;
    type Hyper = Self;

    fn into_hyper(self) -> Self::Hyper {
        self
    }
}

impl<S, B> HttpService<Tower> for S
where
    S: tower_service::Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>>,
    S: Clone + 'static,
    B: Body<Error: Into<BoxError>> + 'static,
{
    type Body = B;
    type Hyper = TowerToHyperService<Self>;

    fn into_hyper(self) -> Self::Hyper {
        TowerToHyperService::new(self)
    }
}

/// What a server takes: an [`HttpService`], or a tower service that makes one from the client's address,
/// such as axum's `into_make_service_with_connect_info::<SocketAddr>()`.
///
/// It is implemented for both, and the compiler infers `Kind`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an HTTP service",
    label = "this cannot answer a `Request<hyper::body::Incoming>` with a `Response`",
    note = "pass a tower or hyper service whose error converts to `Box<dyn Error + Send + Sync>`",
    note = "an axum `Router<S>` needs `.with_state(..)` first, and a function needs a router or `service_fn`",
    note = "a service that takes only axum's `Request` goes in `Router::new().fallback_service(..)`",
    note = "a service that makes services must take a `SocketAddr`, as `into_make_service_with_connect_info::<SocketAddr>()` does"
)]
pub trait MakeHttpService<Kind>: 'static {
    /// The body of a response.
    type Body: Body<Error: Into<BoxError>> + 'static;

    /// A connection's service, in hyper's terms.
    type Hyper: Service<Request<Incoming>, Response = Response<Self::Body>, Error: Into<BoxError>> + 'static;

    /// Makes the service of one connection.
    fn make(
        self,
        peer_addr: impl FnOnce() -> io::Result<SocketAddr>,
    ) -> impl Future<Output = Result<Self::Hyper, BoxError>>;
}

#[derive(Debug)]
pub struct Shared<Kind>(PhantomData<Kind>);

#[derive(Debug)]
pub struct PerClient<Kind>(PhantomData<Kind>);

impl<Kind, S: HttpService<Kind>> MakeHttpService<Shared<Kind>> for S {
    type Body = S::Body;
    type Hyper = S::Hyper;

    async fn make(mut self, _: impl FnOnce() -> io::Result<SocketAddr>) -> Result<Self::Hyper, BoxError> {
        build_layers(&mut self);
        Ok(self.into_hyper())
    }
}

impl<Kind, M> MakeHttpService<PerClient<Kind>> for M
where
    M: tower_service::Service<SocketAddr, Response: HttpService<Kind>, Error: Into<BoxError>> + 'static,
{
    type Body = <M::Response as HttpService<Kind>>::Body;
    type Hyper = <M::Response as HttpService<Kind>>::Hyper;

    async fn make(
        mut self,
        peer_addr: impl FnOnce() -> io::Result<SocketAddr>,
    ) -> Result<Self::Hyper, BoxError> {
        let address = peer_addr()?;
        poll_fn(|context| self.poll_ready(context)).await.map_err(Into::into)?;
        Ok(self.call(address).await.map_err(Into::into)?.into_hyper())
    }
}
