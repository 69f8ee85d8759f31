//! The connection information available to a service, and the request named in a stall report.

use std::os::unix::net::UnixStream;

use axum::body::Body;
use axum::extract::ConnectInfo;
use futures_util::stream;

use super::*;

fn build_peer_address_router() -> Router {
    Router::new().route("/", get(async |ConnectInfo(client): ConnectInfo<SocketAddr>| client.to_string()))
}

on_both_backends!(
    fn connect_info_is_the_clients_address(backend: Backend) {
        let group = build_group(backend, 1);
        let app = build_peer_address_router().into_make_service_with_connect_info::<SocketAddr>();
        let client = connect(group.listen_http(ANY_PORT, app).unwrap().local_addr());
        assert_eq!(send_request(&client, GET), (200, client.local_addr().unwrap().to_string()));
    }

    fn connect_info_is_the_address_in_a_proxy_header(backend: Backend) {
        let group = build_group(backend, 1);
        let app = build_peer_address_router().into_make_service_with_connect_info::<SocketAddr>();
        let options = ringloop::Options::new().layer(ringloop::ProxyProtocol::required());
        let client =
            connect(group.listen_http_with(ANY_PORT, options, Default::default(), app).unwrap().local_addr());
        let proxied = [b"PROXY TCP4 192.0.2.7 192.0.2.1 4000 80\r\n", GET].concat();
        assert_eq!(send_request(&client, &proxied), (200, "192.0.2.7:4000".into()));
    }

    fn a_make_service_is_served_on_a_unix_socket(backend: Backend) {
        let group = build_group(backend, 1);
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        group.listen_http(path.as_path(), build_router().into_make_service()).unwrap();
        let mut client = UnixStream::connect(path).unwrap();
        client.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        assert!(std::io::read_to_string(client).unwrap().ends_with("hello"));
    }

    fn a_request_over_a_unix_socket_has_its_clients_credentials(backend: Backend) {
        let group = build_group(backend, 1);
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let get_pid = async |axum::Extension(client): axum::Extension<ringloop::UnixCredentials>| {
            format!("{:?}", client.pid)
        };
        group.listen_http(path.as_path(), Router::new().route("/", get(get_pid))).unwrap();
        let mut client = UnixStream::connect(path).unwrap();
        client.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        assert!(std::io::read_to_string(client).unwrap().ends_with(&format!("Some({})", std::process::id())));
    }

    fn a_service_runs_as_a_tokio_task(backend: Backend) {
        let group = build_group(backend, 1);
        let router = Router::new().route("/", get(async || tokio::task::try_id().is_some().to_string()));
        assert_eq!(send_request(&connect(start_server(&group, router)), GET), (200, "true".into()));
    }

    fn service_can_spawn_many_local_tasks_and_exhaust_the_coop_budget(backend: Backend) {
        let handle = async || {
            for _ in 0..300 {
                tokio::task::coop::consume_budget().await;
            }
            (0..300).for_each(|_| drop(tokio::task::spawn_local(async {})));
            "done"
        };
        let group = build_group(backend, 1);
        let client = connect(start_server(&group, Router::new().route("/", get(handle))));
        (0..3).for_each(|_| assert_eq!(send_request(&client, GET), (200, "done".into())));
    }

    fn a_routers_layers_keep_their_state_between_requests(backend: Backend) {
        use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

        let group = build_group(backend, 1);
        let build_count = std::sync::Arc::new(AtomicUsize::new(0));
        let counter = build_count.clone();
        let layer = tower_layer::layer_fn(move |service| {
            counter.fetch_add(1, Relaxed);
            service
        });
        let client = connect(start_server(&group, build_router().layer(layer)));
        assert_serves(&client);
        let expected = build_count.load(Relaxed);
        (0..3).for_each(|_| assert_serves(&client));
        assert_eq!(build_count.load(Relaxed), expected);
    }

    fn disabled_http_version_is_not_served(backend: Backend) {
        let group = build_group(backend, 1);
        let http = ringloop::http::Http::new().configure(|hyper| *hyper = hyper.clone().http2_only());
        let server =
            group.listen_http_with(ANY_PORT, ringloop::Options::new(), http, build_router()).unwrap();
        let mut client = connect(server.local_addr());
        client.write_all(GET).unwrap();
        assert_eq!(read_to_end(&client), b"");
    }

    fn stall_report_has_the_escaped_and_truncated_request_path(backend: Backend) {
        let long = format!("/{}", "x".repeat(200));
        for (path, name) in [
            ("/body?key=secret", "GET /body"),
            ("/\u{2028}\u{9b}", r"GET /\xe2\x80\xa8\xc2\x9b"),
            (&long, &format!("GET {}", &long[..88])),
        ] {
            let (stall_sender, stalls) = channel();
            let (release, released) = channel::<()>();
            let builder =
                EventLoopGroup::builder().backend(backend).loops(1).stall_threshold(400 * MILLISECOND);
            let group = builder.on_stall(move |stall| _ = stall_sender.send(stall.clone())).build().unwrap();
            let released = std::sync::Arc::new(std::sync::Mutex::new(released));
            let block = move || released.lock().unwrap().recv().map(|()| "");
            let in_body = block.clone();
            let router = Router::new()
                .route("/body", get(async || Body::from_stream(stream::once(async move { in_body() }))))
                .fallback(async move || _ = block());
            let mut client = connect(start_server(&group, router));
            write!(client, "GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
            wait_until("the stall is detected", || group.metrics().stalls > 0);
            drop(release);
            let stall = receive_event(&stalls);
            assert_eq!((stall.culprit, stall.request.as_deref()), ("an HTTP request", Some(name)));
            assert!(stall.to_string().starts_with(&format!("{name} h")), "{stall}");
        }
    }
);

#[cfg(feature = "tls")]
on_both_backends!(
    fn each_request_carries_the_clients_certificate(backend: Backend) {
        use std::sync::Arc;

        use ringloop::{Options, TlsInfo};
        use rustls::server::WebPkiClientVerifier;

        let group = build_group(backend, 1);
        let server = pki::Identity::new();
        let user = pki::Identity::new();
        let verifier =
            WebPkiClientVerifier::builder_with_provider(user.roots(), pki::provider()).build().unwrap();
        let config = pki::server_builder().with_client_cert_verifier(verifier);
        let options = Options::new()
            .tls_server(config.with_single_cert(server.chain(), server.key.clone_key()).unwrap());
        let expected = user.chain();
        let check = async move |tls: axum::Extension<Arc<TlsInfo>>| {
            format!("<{}>", tls.peer_certificates == expected)
        };
        let router = Router::new().route("/", get(check));
        let address =
            group.listen_http_with(ANY_PORT, options, Default::default(), router).unwrap().local_addr();

        let config = pki::client_builder(rustls::ALL_VERSIONS).with_root_certificates(server.roots());
        let mut client =
            pki::client_with(config.with_client_auth_cert(user.chain(), user.key).unwrap(), address);
        client.write_all(&[GET, b"GET / HTTP/1.0\r\n\r\n"].concat()).unwrap();
        assert_eq!(std::io::read_to_string(client).unwrap().matches("<true>").count(), 2);
    }
);
