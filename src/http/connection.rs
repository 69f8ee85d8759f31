//! Serves one connection: runs hyper while it has work, performs the supervisor's actions, and ends the stream.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::service::{Service, service_fn};
use hyper::{Request, Response};
use hyper_util::server::conn::auto::Builder;
use tokio::io::AsyncWrite;

use super::any_thread::AnyThread;
use super::axum_support::call_with_body_timeout;
use super::glue::Executor;
use super::limits::HttpLimits;
use super::memory::InputCounts;
use super::responses::{ResponseFuture, ResponseGuard, Responses, ServiceFuture};
use super::service::{BoxError, MakeHttpService};
use super::supervisor::{CloseMode, Supervisor, SupervisorAction};
use super::task::{TokioTask, poll_with_origin};
use super::transport::{Protocol, SharedTransport, Transport};
use crate::asynchronous::Stream;
use crate::extension::{LoopRef, WakeTimer, is_budget_exhausted};
use crate::{CloseReason, ConnId, Options, buffer_budget, local};

/// How often a request that waits for the memory budget checks it.
const ADMISSION_RETRY_DELAY: Duration = Duration::from_millis(20);

/// What the connections of one server share.
pub(super) struct ServerConfig {
    pub builder: Arc<Builder<Executor>>,
    pub limits: HttpLimits,
    /// The user's options, which a connection gets back when it is upgraded.
    pub options: Options,
}

struct HttpConnection {
    id: ConnId,
    config: Arc<ServerConfig>,
    transport: SharedTransport,
    responses: Rc<Responses>,
    supervisor: Supervisor,
    /// The task of hyper's connection, or `None` while an HTTP/1 connection is idle.
    hyper: Option<TokioTask<Result<(), CloseMode>>>,
    timer: WakeTimer,
    has_ended: bool,
}

/// `stream` has the options of `HttpLimits::apply_to`.
pub(super) async fn serve<Kind>(
    config: Arc<ServerConfig>,
    stream: Stream,
    service: impl MakeHttpService<Kind>,
) -> io::Result<()> {
    let mut connection = HttpConnection::new(config, stream)?;
    // Boxed, so that an idle connection's task has no space for it.
    let service = Rc::new(Box::pin(service.make(|| connection.peer_addr())).await.map_err(into_io_error)?);
    let close_mode = poll_fn(|context| connection.poll_serve(context, &service)).await;
    connection.end(close_mode).await
}

impl HttpConnection {
    fn new(config: Arc<ServerConfig>, mut stream: Stream) -> io::Result<Self> {
        // This fails away from the stream's loop.
        stream.read_through_shutdown()?;
        let (id, owner) = (stream.conn_id(), LoopRef::current().expect("it is the stream's loop"));
        let versions = (config.builder.is_http1_available(), config.builder.is_http2_available());
        Ok(Self {
            id,
            config,
            transport: SharedTransport::new(stream, versions),
            responses: Responses::new(owner),
            supervisor: Supervisor::new(local::now()),
            hyper: None,
            timer: WakeTimer::for_timeout(),
            has_ended: false,
        })
    }

    /// The client of a Unix socket gets `0.0.0.0:0`, so that any router can be served on one.
    fn peer_addr(&self) -> io::Result<SocketAddr> {
        let address = self.transport.lock().stream.inspect(|conn| conn.peer_addr())?;
        Ok(address.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()))
    }

    fn poll_serve<S, B>(&mut self, context: &mut Context<'_>, service: &Rc<S>) -> Poll<CloseMode>
    where
        S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>> + 'static,
        B: Body<Error: Into<BoxError>> + 'static,
    {
        self.responses.owner().set_stall_label(|| "an HTTP connection");
        let close_mode = loop {
            let mut transport = self.transport.lock();
            let mut status = transport.stream.poll_status(context);
            let needs_hyper = self.hyper.is_none() && transport.poll_has_input(context);
            drop(transport);
            self.responses.is_stopping.set(status.is_stopping);
            // The loop reads many requests before their tasks run, so it cannot hold all of them back itself.
            if needs_hyper && status.close_reason.is_none() && is_budget_exhausted() {
                let now = local::now();
                self.timer.wake_by(now + ADMISSION_RETRY_DELAY, now, context.waker());
                return Poll::Pending;
            }
            if needs_hyper {
                self.start_hyper(service.clone());
            }
            if let Some(hyper) = &mut self.hyper
                && let Poll::Ready(result) = hyper.poll_output(context)
            {
                if self.transport.lock().is_releasing && !matches!(result, Err(CloseMode::Failed(_))) {
                    self.transport.lock().on_hyper_released();
                    self.stop_hyper(context);
                    continue;
                }
                break result.err().unwrap_or_else(|| self.on_hyper_finished());
            }
            if let Some(reason) = status.close_reason.take() {
                break CloseMode::Closed(reason);
            }
            if self.responses.has_queued_frames.get() {
                self.wake_hyper(|_| ());
            }
            if status.has_eof || status.is_stopping {
                status = self.transport.lock().stream.poll_status(context);
            }
            let now = local::now();
            let action = self.supervisor.check(
                now,
                &self.config.limits,
                &status,
                &mut self.transport.lock(),
                &self.responses,
            );
            match action {
                SupervisorAction::Wait(deadline) => {
                    let counts = &mut self.transport.lock().input_counts;
                    if !self.responses.memory.borrow_mut().update(self.id, counts) {
                        break CloseMode::Closed(CloseReason::MemoryLimit(buffer_budget()));
                    }
                    if let Some(deadline) = deadline {
                        self.timer.wake_by(deadline, now, context.waker());
                    }
                    return Poll::Pending;
                }
                SupervisorAction::WakeHyper => self.wake_hyper(|_| ()),
                SupervisorAction::GoAway => self.wake_hyper(|transport| transport.should_send_goaway = true),
                SupervisorAction::ReleaseHyper => self.wake_hyper(|transport| transport.is_releasing = true),
                SupervisorAction::End(close_mode) => break close_mode,
            }
        };
        self.stop_hyper(context);
        Poll::Ready(close_mode)
    }

    fn start_hyper<S, B>(&mut self, service: Rc<S>)
    where
        S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>> + 'static,
        B: Body<Error: Into<BoxError>> + 'static,
    {
        self.supervisor.on_hyper_started(local::now());
        let (transport, responses) = (self.transport.clone(), self.responses.clone());
        let (config, stream_window) = (self.config.clone(), self.config.limits.stream_window);
        let (io, body_timeout) =
            (AnyThread::new(transport.clone(), responses.owner().clone()), config.limits.body);
        let (request_transport, task_responses) = (transport.clone(), responses.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            let reader = request_transport.lock().on_request(&mut request);
            reader.into_iter().for_each(Waker::wake);
            let (response, mut request) =
                (ResponseGuard::new(&responses, &request, stream_window), Some(request));
            let reply = response.poll_service(|| {
                match call_with_body_timeout(&*service, &mut request, body_timeout) {
                    Some(future) => ServiceFuture::Timed { future },
                    None => ServiceFuture::Plain {
                        future: service
                            .call(request.take().expect("call_with_body_timeout left the request")),
                    },
                }
            });
            ResponseFuture::new(reply, response)
        });
        let task = TokioTask::new(async move {
            let (result, has_open_response) = {
                let mut connection = pin!(config.builder.serve_connection_with_upgrades(io, service));
                let result = poll_fn(|context| {
                    let should_send_goaway = transport.lock().begin_hyper_poll(context.waker());
                    if should_send_goaway {
                        connection.as_mut().graceful_shutdown();
                    }
                    let poll = poll_with_origin(true, || connection.as_mut().poll(context));
                    task_responses.has_queued_frames.set(false);
                    poll
                })
                .await;
                (result, task_responses.is_any_in_progress())
            };
            // The transport has been dropped if the service did not ask for the upgraded connection.
            if task_responses.has_accepted_upgrade.get() && transport.lock().has_hyper {
                transport.lock().protocol = Protocol::Upgraded;
            }
            result.map_err(|error| {
                // An error of any other type counts as the server's, and ends in a reset.
                let is_clients_error = error.is::<io::Error>()
                    || error.downcast_ref::<hyper::Error>().is_some_and(|error| !error.is_user());
                // GOAWAY tells an HTTP/2 client that its responses were truncated.
                let is_truncated = transport.lock().protocol != Protocol::Http2 && has_open_response;
                if is_clients_error && !is_truncated {
                    CloseMode::ClientError(error)
                } else {
                    CloseMode::Failed(error)
                }
            })
        });
        self.hyper = Some(task);
    }

    /// Applies `change` to the transport, and wakes hyper's task.
    fn wake_hyper(&self, change: fn(&mut Transport)) {
        let mut transport = self.transport.lock();
        change(&mut transport);
        let waker = transport.hyper_waker.take();
        drop(transport);
        waker.into_iter().for_each(Waker::wake);
    }

    fn stop_hyper(&mut self, context: &mut Context<'_>) {
        if let Some(mut hyper) = self.hyper.take() {
            hyper.stop(context);
        }
        let mut transport = self.transport.lock();
        (transport.has_large_input, transport.hyper_waker) = (false, None);
        transport.input_counts = InputCounts::default();
        self.responses.memory.borrow_mut().release(self.id);
    }

    fn on_hyper_finished(&self) -> CloseMode {
        let version_error = self.transport.lock().check_version().err().map(BoxError::from);
        version_error
            .or_else(|| self.supervisor.get_client_error(&self.config.limits))
            .map_or(CloseMode::Finished, CloseMode::ClientError)
    }

    /// hyper's connection has been dropped.
    async fn end(&mut self, close_mode: CloseMode) -> io::Result<()> {
        let id = self.id;
        self.has_ended = true;
        self.timer.cancel();
        if self.transport.lock().protocol == Protocol::Upgraded {
            return Ok(id.with(|conn| conn.set_options(self.config.options.clone())).unwrap_or(Ok(()))?);
        }
        let result = match close_mode {
            CloseMode::Finished => Ok(()),
            CloseMode::ClientError(error) => {
                id.with(|conn| conn.close_with_error(error.to_string()));
                Err(into_io_error(error))
            }
            CloseMode::Failed(error) => {
                id.with(|conn| conn.fail(CloseReason::Protocol(error.to_string().into())));
                // The connection's close reason is more specific than hyper's error.
                let failure = self.transport.lock().stream.inspect(|_| ()).err();
                return Err(failure.unwrap_or_else(|| into_io_error(error)));
            }
            CloseMode::Closed(reason) => return Err(reason.into()),
        };
        id.with(|conn| conn.close());
        poll_fn(|context| Pin::new(&mut self.transport.lock().stream).poll_shutdown(context)).await?;
        result
    }
}

impl Drop for HttpConnection {
    /// The future was cancelled. The stream handles a panic by itself.
    fn drop(&mut self) {
        if !self.has_ended && !self.supervisor.is_idle() && !std::thread::panicking() {
            self.id.with(|conn| conn.fail(CloseReason::Aborted));
        }
    }
}

fn into_io_error(error: BoxError) -> io::Error {
    error.downcast().map_or_else(io::Error::other, |error| *error)
}
