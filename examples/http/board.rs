//! The message board: an axum router that does not depend on ringloop.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::extract::{ConnectInfo, Path, State};
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt, stream};
use tokio::sync::{Mutex, broadcast};
use tokio::task::spawn_blocking;

const HISTORY_LEN: usize = 100;
const MAX_MESSAGE: usize = 1024;

/// Returns a future that completes when shutdown starts.
type ShutdownSignal = fn() -> BoxFuture<'static, ()>;

struct Board {
    history: Mutex<VecDeque<String>>,
    broadcaster: broadcast::Sender<String>,
    stopping: ShutdownSignal,
}

impl Board {
    async fn post(&self, author: SocketAddr, text: &str) -> Result<(), &'static str> {
        if text.len() > MAX_MESSAGE || text.contains(char::is_control) {
            return Err("a message is one line of up to 1 KiB\n");
        }
        let message = format!("{}: {text}", author.ip());
        let mut history = self.history.lock().await;
        if history.len() == HISTORY_LEN {
            history.pop_front();
        }
        history.push_back(message.clone());
        _ = self.broadcaster.send(message);
        Ok(())
    }

    /// New messages, until shutdown or until the subscriber lags by more than `HISTORY_LEN`.
    fn subscribe(&self) -> impl Stream<Item = String> + use<> {
        let next = async |mut receiver: broadcast::Receiver<_>| Some((receiver.recv().await.ok()?, receiver));
        stream::unfold(self.broadcaster.subscribe(), next).take_until((self.stopping)())
    }
}

type BoardState = State<Arc<Board>>;

async fn post_message(
    State(board): BoardState,
    ConnectInfo(author): ConnectInfo<SocketAddr>,
    text: String,
) -> Response {
    match board.post(author, &text).await {
        Ok(()) => StatusCode::CREATED.into_response(),
        Err(reason) => (StatusCode::UNPROCESSABLE_ENTITY, reason).into_response(),
    }
}

async fn list_messages(State(board): BoardState) -> String {
    board.history.lock().await.iter().flat_map(|message| [message, "\n"]).collect()
}

/// Runs on the blocking pool, because the search may be slow.
async fn search_messages(State(board): BoardState, Path(text): Path<String>) -> Result<String, StatusCode> {
    let messages = list_messages(State(board)).await;
    let text = text.to_lowercase();
    let found = spawn_blocking(move || {
        messages.split_inclusive('\n').filter(|message| message.to_lowercase().contains(&text)).collect()
    });
    found.await.or(Err(StatusCode::INTERNAL_SERVER_ERROR))
}

async fn stream_events(State(board): BoardState) -> impl IntoResponse {
    let events = board.subscribe().map(|message| Ok::<_, Infallible>(Event::default().data(message)));
    Sse::new(events).keep_alive(KeepAlive::default())
}

async fn upgrade_websocket(
    State(board): BoardState,
    ConnectInfo(author): ConnectInfo<SocketAddr>,
    upgrade: WebSocketUpgrade,
) -> Response {
    upgrade
        .max_message_size(MAX_MESSAGE)
        .on_upgrade(async move |socket| _ = serve_websocket(&board, author, socket).await)
}

async fn serve_websocket(
    board: &Board,
    author: SocketAddr,
    mut socket: WebSocket,
) -> Result<(), axum::Error> {
    let mut messages = pin!(board.subscribe());
    loop {
        tokio::select! {
            biased;
            message = messages.next() => match message {
                Some(message) => socket.send(Message::text(message)).await?,
                None => return socket.send(Message::Close(None)).await,
            },
            received = socket.recv() => match received.transpose()? {
                Some(Message::Text(text)) => {
                    if let Err(reason) = board.post(author, &text).await {
                        socket.send(Message::text(reason)).await?;
                    }
                }
                Some(_) => {}
                None => return Ok(()),
            },
        }
    }
}

pub fn router(stopping: ShutdownSignal) -> Router {
    let board =
        Board { history: Mutex::default(), broadcaster: broadcast::Sender::new(HISTORY_LEN), stopping };
    Router::new()
        .route("/", get(async || "Hello, world!\n"))
        .route("/echo", post(async |body: Bytes| body))
        .route("/messages", get(list_messages).post(post_message))
        .route("/search/{text}", get(search_messages))
        .route("/events", get(stream_events))
        .route("/ws", any(upgrade_websocket))
        .with_state(Arc::new(board))
}
