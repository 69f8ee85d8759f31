//! The router. It uses only tokio's APIs, except for the shutdown signal in `stream_events`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::extract::{ConnectInfo, Path, State};
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use futures_util::stream::{self, SplitSink};
use futures_util::{SinkExt, StreamExt};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::sync::{Mutex, OnceCell, watch};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower_http::services::ServeDir;
use tower_http::timeout::TimeoutLayer;

/// The application's external dependencies.
#[derive(Clone)]
pub struct Services {
    pub redis: SocketAddr,
    /// Another copy of the application.
    pub upstream: SocketAddr,
    pub files: PathBuf,
}

struct App {
    redis: redis::Client,
    connection: OnceCell<MultiplexedConnection>,
    upstream: String,
    reqwest: reqwest::Client,
    hyper: Client<HttpConnector, Body>,
    subscribers: Mutex<Vec<SplitSink<WebSocket, Message>>>,
    /// Set only on tokio, which has no built-in shutdown signal.
    is_stopping: watch::Receiver<bool>,
}

impl App {
    async fn get_redis_connection(&self) -> Result<MultiplexedConnection, AppError> {
        Ok(self.connection.get_or_try_init(|| self.redis.get_multiplexed_async_connection()).await?.clone())
    }
}

struct AppError(String);

impl<E: std::error::Error> From<E> for AppError {
    fn from(error: E) -> Self {
        Self(format!("{error:?}"))
    }
}

impl IntoResponse for AppError {
    fn into_response(self) -> Response {
        (StatusCode::INTERNAL_SERVER_ERROR, self.0).into_response()
    }
}

type AppState = State<Arc<App>>;
type TextResult = Result<String, AppError>;

pub fn router(services: &Services, is_stopping: watch::Receiver<bool>) -> Router {
    let app = App {
        redis: redis::Client::open(format!("redis://{}", services.redis)).expect("an address is a valid URL"),
        connection: OnceCell::new(),
        upstream: format!("http://{}", services.upstream),
        reqwest: reqwest::Client::builder().no_proxy().build().expect("it needs no TLS"),
        hyper: Client::builder(TokioExecutor::new()).build_http(),
        subscribers: Mutex::default(),
        is_stopping,
    };
    let timeout = TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, Duration::from_millis(20));
    Router::new()
        .route("/", get(async || "hello"))
        .route("/whoami", get(async |ConnectInfo(client): ConnectInfo<SocketAddr>| client.to_string()))
        .route("/never", get(std::future::pending::<()>).layer(timeout))
        .route("/tasks", get(spawn_tasks))
        .route("/child", get(run_child))
        .route("/events", get(stream_events))
        .route("/ws", any(echo_websocket))
        .route("/room", any(broadcast_websocket))
        .route("/count/{key}", get(increment_key))
        .route("/pop/{key}", get(pop_list))
        .route("/reqwest", get(call_by_reqwest))
        .route("/hyper", get(call_by_hyper))
        .route("/grpc", get(call_by_tonic))
        .nest_service("/files", ServeDir::new(&services.files))
        .route_service("/grpc.health.v1.Health/{method}", tonic_health::server::health_reporter().1)
        .with_state(Arc::new(app))
}

async fn spawn_tasks() -> TextResult {
    let mut tasks = tokio::task::JoinSet::new();
    for number in 0..100u64 {
        tasks.spawn(async move {
            tokio::time::sleep(Duration::from_millis(number % 3)).await;
            number
        });
        tasks.spawn_blocking(move || number);
    }
    Ok(tasks.join_all().await.iter().sum::<u64>().to_string())
}

async fn run_child() -> TextResult {
    Ok(String::from_utf8(tokio::process::Command::new("echo").arg("child").output().await?.stdout)?)
}

async fn stream_events(State(app): AppState) -> impl IntoResponse {
    let mut is_stopping = app.is_stopping.clone();
    let end = async move {
        tokio::select! {
            () = ringloop::asynchronous::stopping() => {}
            _ = is_stopping.wait_for(|&is_stopping| is_stopping) => {}
        }
        Event::default().data("last")
    };
    let events = stream::iter([Event::default().data("first")]).chain(stream::once(end));
    Sse::new(events.map(Ok::<_, Infallible>))
        .keep_alive(KeepAlive::new().interval(Duration::from_millis(5)).text("alive"))
}

/// Echoes through two tasks.
async fn echo_websocket(upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async |socket| {
        let (sender, receiver) = socket.split();
        _ = tokio::spawn(receiver.forward(sender)).await;
    })
}

/// Sends each message to every subscriber, including those accepted on other threads.
async fn broadcast_websocket(State(app): AppState, upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async move |socket| {
        let (sender, mut receiver) = socket.split();
        app.subscribers.lock().await.push(sender);
        while let Some(Ok(message)) = receiver.next().await {
            for subscriber in app.subscribers.lock().await.iter_mut() {
                _ = subscriber.send(message.clone()).await;
            }
        }
    })
}

async fn increment_key(State(app): AppState, Path(key): Path<String>) -> TextResult {
    Ok(app.get_redis_connection().await?.incr::<_, _, u64>(key, 1).await?.to_string())
}

/// Waits until something is pushed to the list.
async fn pop_list(State(app): AppState, Path(key): Path<String>) -> TextResult {
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    let mut connection = app.redis.get_multiplexed_async_connection_with_config(&config).await?;
    Ok(connection.blpop::<_, (String, String)>(key, 0.0).await?.1)
}

async fn call_by_reqwest(State(app): AppState) -> TextResult {
    Ok(app.reqwest.get(&app.upstream).send().await?.text().await?)
}

async fn call_by_hyper(State(app): AppState) -> Result<Response, AppError> {
    Ok(app.hyper.get(app.upstream.parse()?).await?.map(Body::new))
}

async fn call_by_tonic(State(app): AppState) -> TextResult {
    let channel = tonic::transport::Endpoint::try_from(app.upstream.clone())?.connect().await?;
    let reply = HealthClient::new(channel).check(HealthCheckRequest::default()).await?;
    Ok(reply.get_ref().status().as_str_name().into())
}
