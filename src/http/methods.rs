//! The methods and traits that the feature `hyper` adds to types outside this module.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::rt::{self, ReadBufCursor};
use tokio::io::AsyncWrite;

use super::glue::read_stream;
use super::server::Http;
use super::service::MakeHttpService;
use crate::asynchronous::Stream;
use crate::{Endpoint, Error, EventLoop, EventLoopGroup, Options, Server};

impl EventLoopGroup {
    /// Serves a clone of `service` on each connection, over HTTP/1.1 with upgrades, and over HTTP/2
    /// with prior knowledge. Both carry WebSockets.
    ///
    /// A graceful shutdown closes idle connections, and lets requests in progress finish.
    ///
    /// # Errors
    /// If the address is malformed or cannot be bound, or the group is shutting down.
    pub fn listen_http<E: Endpoint, Kind: 'static>(
        &self,
        endpoint: E,
        service: impl MakeHttpService<Kind> + Clone + Send + Sync,
    ) -> Result<Server<E::Address>, Error> {
        self.listen_http_with(endpoint, Options::new(), Http::new(), service)
    }

    /// [`listen_http`](Self::listen_http) with settings for the sockets and for HTTP.
    ///
    /// # Errors
    /// As for [`listen_http`](Self::listen_http), and if the options contradict each other.
    pub fn listen_http_with<E: Endpoint, Kind: 'static>(
        &self,
        endpoint: E,
        options: Options,
        http: Http,
        service: impl MakeHttpService<Kind> + Clone + Send + Sync,
    ) -> Result<Server<E::Address>, Error> {
        let (options, serve) = http.prepare_listener(options, service);
        self.listen_async_with(endpoint, options, serve)
    }
}

impl EventLoop {
    /// [`EventLoopGroup::listen_http`] on this loop alone.
    ///
    /// # Errors
    /// If the address is malformed or cannot be bound, or the loop is shutting down.
    pub fn listen_http<E: Endpoint, Kind: 'static>(
        &self,
        endpoint: E,
        service: impl MakeHttpService<Kind> + Clone + Send + Sync,
    ) -> Result<Server<E::Address>, Error> {
        self.listen_http_with(endpoint, Options::new(), Http::new(), service)
    }

    /// [`listen_http`](Self::listen_http) with settings for the sockets and for HTTP.
    ///
    /// # Errors
    /// As for [`listen_http`](Self::listen_http), and if the options contradict each other.
    pub fn listen_http_with<E: Endpoint, Kind: 'static>(
        &self,
        endpoint: E,
        options: Options,
        http: Http,
        service: impl MakeHttpService<Kind> + Clone + Send + Sync,
    ) -> Result<Server<E::Address>, Error> {
        let (options, serve) = http.prepare_listener(options, service);
        self.listen_async_with(endpoint, options, serve)
    }
}

impl rt::Read for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        read_stream(self, context, buffer)
    }
}

impl rt::Write for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        AsyncWrite::poll_write(self, context, data)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        AsyncWrite::poll_write_vectored(self, context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        AsyncWrite::poll_flush(self, context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        AsyncWrite::poll_shutdown(self, context)
    }
}
