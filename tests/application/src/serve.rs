//! Serves the router by `axum::serve` or by ringloop.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use axum::Router;
use axum::serve::ListenerExt;
use ringloop::http::Http;
use ringloop::{Backend, EventLoopGroup, Options};
use tokio::sync::{oneshot, watch};

use crate::app::{Services, router};

#[derive(Clone, Copy, Debug)]
pub enum Host {
    /// The `current_thread` runtime.
    Tokio,
    Ringloop {
        backend: Backend,
        loops: usize,
    },
}

pub struct RunningServer {
    pub address: SocketAddr,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl RunningServer {
    pub fn start(host: Host, services: Services) -> Self {
        Self::start_with(host, Http::new(), move |is_stopping| router(&services, is_stopping))
    }

    /// Serves the result of `build_router`, whose argument signals a shutdown on tokio. Only ringloop
    /// uses `http`.
    pub fn start_with(
        host: Host,
        http: Http,
        build_router: impl FnOnce(watch::Receiver<bool>) -> Router + Send + 'static,
    ) -> Self {
        let (ready, address) = mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || serve(host, http, build_router, ready, stopped));
        Self { address: address.recv().expect("the server starts"), stop, thread }
    }

    /// Starts a graceful shutdown. The returned thread exits when it completes.
    pub fn stop(self) -> JoinHandle<()> {
        _ = self.stop.send(());
        self.thread
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve(
    host: Host,
    http: Http,
    build_router: impl FnOnce(watch::Receiver<bool>) -> Router,
    ready: mpsc::Sender<SocketAddr>,
    stopped: oneshot::Receiver<()>,
) {
    let (stop_sender, is_stopping) = watch::channel(false);
    let app = build_router(is_stopping).into_make_service_with_connect_info::<SocketAddr>();
    match host {
        Host::Tokio => {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            ready.send(listener.local_addr().unwrap()).unwrap();
            // As ringloop does by default.
            let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
            let stop = async move {
                _ = stopped.await;
                _ = stop_sender.send(true);
            };
            axum::serve(listener, app).with_graceful_shutdown(stop).await.unwrap();
        }
        Host::Ringloop { backend, loops } => {
            let group = EventLoopGroup::builder().backend(backend).loops(loops).build().unwrap();
            let server = group.listen_http_with("127.0.0.1:0", Options::new(), http, app).unwrap();
            ready.send(server.local_addr()).unwrap();
            group.run_until(stopped).await.unwrap();
        }
    }
}
