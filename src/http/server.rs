//! The settings of an HTTP server, and the ways to start one.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::server::conn::auto::Builder;

use super::connection::{ServerConfig, serve};
use super::glue::{Executor, Timer};
use super::limits::HttpLimits;
use super::service::MakeHttpService;
use crate::Options;
use crate::asynchronous::Stream;

const DEFAULT_HTTP2_BUFFER: usize = 8 * 1024 * 1024;

/// The window with which HTTP/2 starts.
const MIN_HTTP2_WINDOW: usize = 65_535;

type ServeFuture = Pin<Box<dyn Future<Output = io::Result<()>>>>;

/// The settings of an HTTP server. It is cheap to clone.
///
/// For each timeout, zero is no limit. They are suspended while reads are paused. None applies to an
/// idle response, such as a long poll or an event stream, or to an upgraded connection.
#[derive(Clone, Debug)]
#[must_use]
pub struct Http {
    builder: Arc<Builder<Executor>>,
    limits: HttpLimits,
}

impl Default for Http {
    fn default() -> Self {
        let mut builder = Builder::new(Executor);
        // As everywhere in ringloop, a client that has finished sending still gets its reply. hyper's
        // own timeout is off because it cannot tell an idle connection from a slow head.
        builder.http1().timer(Timer).half_close(true).header_read_timeout(None);
        builder.http2().timer(Timer).enable_connect_protocol();
        Self { builder: Arc::new(builder), limits: HttpLimits::default() }
            .http2_buffer_limit(DEFAULT_HTTP2_BUFFER)
    }
}

fn timeout_or_max(limit: Duration) -> Duration {
    if limit.is_zero() { Duration::MAX } else { limit }
}

impl Http {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Closes a connection that takes longer than this to send the head of a request: its first from
    /// when it opened, and a later one from its first byte. The default is 30 s.
    pub fn header_read_timeout(mut self, limit: Duration) -> Self {
        self.limits.head = timeout_or_max(limit);
        self
    }

    /// Closes a connection that has had no request in progress for this long. That is not an error.
    /// The default is 75 s.
    pub fn idle_timeout(mut self, limit: Duration) -> Self {
        self.limits.idle = timeout_or_max(limit);
        self
    }

    /// Fails a request's body if none of it comes for this long while the client is free to send.
    /// The default is 60 s.
    ///
    /// Over HTTP/2 it applies only to a body of known length, since a gRPC stream may be idle, and only if the
    /// service is an axum `Router`, since hyper's own body type cannot be given a timeout.
    pub fn body_read_timeout(mut self, limit: Duration) -> Self {
        self.limits.body = timeout_or_max(limit);
        self
    }

    /// Resets a client that reads none of its pending output for this long. It applies to the
    /// socket, and not to an HTTP/2 stream that gets no window. The default is 60 s, and it can be an eighth late.
    pub fn send_timeout(mut self, limit: Duration) -> Self {
        self.limits.send = timeout_or_max(limit);
        self
    }

    /// Sets the receive window of an HTTP/2 connection to `bytes`. Each stream's window is an eighth of that,
    /// and its send buffer a sixteenth, but none is below 64 KiB. The default is 8 MiB.
    pub fn http2_buffer_limit(mut self, bytes: usize) -> Self {
        let part = |divisor: usize| (bytes / divisor).clamp(MIN_HTTP2_WINDOW, i32::MAX as usize);
        self.limits.stream_window = part(8);
        self.configure(|builder| {
            let mut http2 = builder.http2();
            http2.initial_connection_window_size(part(1) as u32).initial_stream_window_size(part(8) as u32);
            http2.max_send_buf_size(part(16));
        })
    }

    /// Changes any of hyper's own settings.
    pub fn configure(mut self, change: impl FnOnce(&mut Builder<Executor>)) -> Self {
        change(Arc::make_mut(&mut self.builder));
        self
    }

    /// Serves one connection until it is upgraded, or the kernel has its last response. With
    /// [`listen_async`](crate::EventLoopGroup::listen_async), this allows inspecting a connection first.
    ///
    /// # Errors
    /// If the connection or the service fails, or the client violates the protocol or is too slow.
    ///
    /// # Cancel safety
    /// Dropping the future closes the connection, with a reset if a request is in progress.
    pub fn serve<Kind, S: MakeHttpService<Kind>>(
        &self,
        stream: Stream,
        service: S,
    ) -> impl Future<Output = io::Result<()>> + use<Kind, S> {
        let http = self.clone();
        async move {
            let config = http.into_config(stream.inspect(|conn| conn.options()).unwrap_or_default());
            let options = config.limits.apply_to(config.options.clone());
            stream.conn_id().with(|conn| conn.set_options(options)).transpose()?;
            serve(config, stream, service).await
        }
    }

    /// The arguments of `listen_async_with` that serve `service`.
    pub(super) fn prepare_listener<Kind: 'static, S: MakeHttpService<Kind> + Clone + Send + Sync>(
        self,
        options: Options,
        service: S,
    ) -> (Options, impl Fn(Stream) -> ServeFuture + Send + Sync + 'static) {
        let config = self.into_config(options);
        let options = config.limits.apply_to(config.options.clone());
        (options, move |stream| Box::pin(serve(config.clone(), stream, service.clone())) as ServeFuture)
    }

    fn into_config(self, options: Options) -> Arc<ServerConfig> {
        Arc::new(ServerConfig { builder: self.builder, limits: self.limits.within(&options), options })
    }
}
