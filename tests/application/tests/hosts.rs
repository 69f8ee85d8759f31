//! The same tests of the same router, on tokio and on both of ringloop's backends.

mod support;

use application::{Host, RedisServer, RunningServer, Services};
use axum::body::Body;
use axum::http::{Method, Request, StatusCode};
use futures_util::future::join_all;
use futures_util::{SinkExt, StreamExt};
use hyper_util::rt::{TokioExecutor, TokioIo};
use redis::AsyncCommands;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

struct Setup {
    server: RunningServer,
    /// For HTTP/1.1 and for HTTP/2.
    clients: [reqwest::Client; 2],
    redis: RedisServer,
    files: tempfile::TempDir,
    _upstream: RunningServer,
}

impl Setup {
    fn new(host: Host) -> Self {
        let redis = RedisServer::start();
        let files = tempfile::tempdir().unwrap();
        let services = |upstream| Services { redis: redis.address, upstream, files: files.path().into() };
        // The upstream makes no upstream requests, so that address is a placeholder.
        let upstream = RunningServer::start(host, services(redis.address));
        let server = RunningServer::start(host, services(upstream.address));
        let builder = || reqwest::Client::builder().no_proxy();
        let clients = [builder(), builder().http2_prior_knowledge()].map(|builder| builder.build().unwrap());
        Self { server, clients, redis, files, _upstream: upstream }
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.server.address)
    }

    /// Sends one request over each HTTP version.
    async fn get(&self, path: &str) -> Vec<reqwest::Response> {
        join_all(self.clients.iter().map(async |client| client.get(self.url(path)).send().await.unwrap()))
            .await
    }

    async fn get_texts(&self, path: &str) -> Vec<String> {
        join_all(self.get(path).await.into_iter().map(async |response| response.text().await.unwrap())).await
    }
}

macro_rules! on_every_host {
    ($(async fn $name:ident($setup:ident: Setup) $body:block)+) => {$(
        async fn $name($setup: Setup) $body

        support::test_on_every_host!($name, 60, |host| crate::$name(Setup::new(host)));
    )+};
}

async fn check_echo(mut socket: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>) {
    for message in [Message::text("hello"), Message::binary(vec![7; 3 << 20]), Message::text("again")] {
        socket.send(message.clone()).await.unwrap();
        assert!(socket.next().await.unwrap().unwrap() == message);
    }
}

async fn read_until(response: &mut reqwest::Response, text: &str) {
    while !String::from_utf8_lossy(&response.chunk().await.unwrap().unwrap()).contains(text) {}
}

on_every_host!(
    async fn tasks_timers_and_child_processes_complete(setup: Setup) {
        assert_eq!(setup.get_texts("/tasks").await, ["9900"; 2]);
        assert_eq!(setup.get_texts("/child").await, ["child\n"; 2]);
        for response in setup.get("/never").await {
            assert_eq!(response.status(), StatusCode::REQUEST_TIMEOUT);
        }
    }

    async fn connect_info_holds_the_client_address(setup: Setup) {
        let mut client = TcpStream::connect(setup.server.address).await.unwrap();
        client.write_all(b"GET /whoami HTTP/1.0\r\n\r\n").await.unwrap();
        let mut response = String::new();
        client.read_to_string(&mut response).await.unwrap();
        assert!(response.ends_with(&client.local_addr().unwrap().to_string()), "{response}");
    }

    async fn serve_dir_serves_files(setup: Setup) {
        let text: String = (0..500_000).map(|line| format!("{line}\n")).collect();
        std::fs::write(setup.files.path().join("lines"), &text).unwrap();
        assert!(setup.get_texts("/files/lines").await == [&*text; 2]);
        assert_eq!(setup.get("/files/missing").await[0].status(), StatusCode::NOT_FOUND);
    }

    async fn websocket_echoes_over_http1(setup: Setup) {
        let client = TcpStream::connect(setup.server.address).await.unwrap();
        let url = format!("ws://{}/ws", setup.server.address);
        check_echo(tokio_tungstenite::client_async(url, client).await.unwrap().0).await;
    }

    async fn websockets_write_to_each_other(setup: Setup) {
        let mut members = Vec::new();
        for name in ["one", "two", "three", "four"].map(Message::text) {
            let client = TcpStream::connect(setup.server.address).await.unwrap();
            let url = format!("ws://{}/room", setup.server.address);
            let mut member = tokio_tungstenite::client_async(url, client).await.unwrap().0;
            member.send(name.clone()).await.unwrap();
            members.push(member);
            for member in &mut members {
                assert_eq!(member.next().await.unwrap().unwrap(), name);
            }
        }
    }

    async fn websocket_echoes_over_http2(setup: Setup) {
        let client = TokioIo::new(TcpStream::connect(setup.server.address).await.unwrap());
        let (mut sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), client).await.unwrap();
        tokio::spawn(connection);
        // Complete one request first, so that the server's SETTINGS frame has arrived.
        sender.send_request(Request::get(setup.url("/")).body(Body::empty()).unwrap()).await.unwrap();
        let request = Request::builder().method(Method::CONNECT).uri(setup.url("/ws"));
        let request = request
            .extension(hyper::ext::Protocol::from_static("websocket"))
            .header("sec-websocket-version", "13");
        let response = sender.send_request(request.body(Body::empty()).unwrap()).await.unwrap();
        let upgraded = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        check_echo(WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await).await;
    }

    async fn concurrent_requests_share_a_redis_connection(setup: Setup) {
        let counts = join_all((0..100).map(|_| setup.get_texts("/count/hits"))).await;
        let mut counts: Vec<u32> = counts.concat().iter().map(|count| count.parse().unwrap()).collect();
        counts.sort();
        assert_eq!(counts, (1..=200).collect::<Vec<_>>());
    }

    async fn http_and_grpc_clients_reach_the_upstream(setup: Setup) {
        for (path, expected) in [("/reqwest", "hello"), ("/hyper", "hello"), ("/grpc", "SERVING")] {
            assert_eq!(join_all((0..10).map(|_| setup.get_texts(path))).await.concat(), [expected; 20]);
        }
    }

    async fn grpc_health_service_responds(setup: Setup) {
        let channel = tonic::transport::Endpoint::try_from(setup.url("")).unwrap().connect().await.unwrap();
        let mut client = HealthClient::new(channel);
        let mut updates = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
        assert_eq!(updates.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
        let unknown = client.check(HealthCheckRequest { service: "unknown".into() }).await;
        assert_eq!(unknown.unwrap_err().code(), tonic::Code::NotFound);
    }

    async fn a_shutdown_finishes_queries_and_ends_event_streams(setup: Setup) {
        let mut streams = setup.get("/events").await;
        for events in &mut streams {
            read_until(events, "data: first").await;
            read_until(events, ": alive").await;
        }
        let queries =
            setup.clients.each_ref().map(|client| tokio::spawn(client.get(setup.url("/pop/jobs")).send()));
        let redis = redis::Client::open(format!("redis://{}", setup.redis.address)).unwrap();
        let mut redis = redis.get_multiplexed_async_connection().await.unwrap();
        let info = redis::cmd("INFO");
        while !info.query_async::<String>(&mut redis).await.unwrap().contains("blocked_clients:2") {}

        let server = setup.server.stop();
        for events in streams {
            assert!(events.text().await.unwrap().ends_with("data: last\n\n"));
        }
        assert!(!server.is_finished());
        redis.lpush::<_, _, ()>("jobs", &["done"; 2]).await.unwrap();
        for query in queries {
            assert_eq!(query.await.unwrap().unwrap().text().await.unwrap(), "done");
        }
        tokio::task::spawn_blocking(|| server.join()).await.unwrap().unwrap();
    }
);
