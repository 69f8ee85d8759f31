//! curl, wrk and h2load.

use std::fs;
use std::process::{Child, Command, Stdio};

use super::*;

/// Returns `None` if `program` is not installed, which skips the test.
fn spawn_client(program: &str, arguments: &[&str]) -> Option<Child> {
    let mut command = Command::new(program);
    command.args(arguments).env("no_proxy", "*").stdout(Stdio::piped());
    is_installed(program).then(|| command.spawn().unwrap())
}

fn spawn_curl(arguments: &[&str]) -> Option<Child> {
    spawn_client("curl", &[&["--silent", "--show-error", "--max-time", "60"], arguments].concat())
}

#[track_caller]
fn wait_for_stdout(client: Child) -> String {
    let output = client.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

const VERSIONS: [(&str, &str); 2] = [("--http1.1", "1.1"), ("--http2-prior-knowledge", "2")];

on_both_backends!(
    fn curl_gets_and_posts_over_both_versions(backend: Backend) {
        let group = build_group(backend, 1);
        let file = tempfile::NamedTempFile::new().unwrap();
        let url = format!("http://{}/", start_server(&group, build_router()));
        let body: String = (0..250_000).map(|number| format!("{number} ")).collect();
        fs::write(&file, &body).unwrap();
        let upload = format!("@{}", file.path().display());
        for (flag, version) in VERSIONS {
            let report = " %{http_code} %{http_version}";
            let Some(get) = spawn_curl(&[flag, "--write-out", report, &url]) else { return };
            assert_eq!(wait_for_stdout(get), format!("hello 200 {version}"));
            let post = spawn_curl(&[flag, "--data-binary", &upload, &format!("{url}echo")]).unwrap();
            assert!(wait_for_stdout(post) == body);
        }
    }

    fn curl_request_completes_during_a_graceful_shutdown(backend: Backend) {
        for (flag, _) in VERSIONS {
            let group = build_group(backend, 1);
            let (router, started) = build_shutdown_router();
            let url = format!("http://{}/wait", start_server(&group, router));
            let Some(client) = spawn_curl(&[flag, &url]) else { return };
            receive_event(&started);
            begin_shutdown(&group);
            assert_eq!(wait_for_stdout(client), "finished");
            assert!(group.await_termination(TEST_TIMEOUT).unwrap());
        }
    }

    fn wrk_sees_no_error(backend: Backend) {
        let group = build_group(backend, 2);
        let url = format!("http://{}/", start_server(&group, build_router()));
        let Some(client) = spawn_client("wrk", &["-t1", "-c32", "-d1s", "--timeout", "60s", &url]) else {
            return;
        };
        let report = wait_for_stdout(client);
        assert!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "{report}");
        assert!(report.contains(" requests in ") && !report.contains(" 0 requests in "), "{report}");
        wait_until("every connection has closed", || group.metrics().connections == 0);
    }

    fn h2load_gets_every_reply(backend: Backend) {
        let group = build_group(backend, 2);
        let url = format!("http://{}/", start_server(&group, build_router()));
        let Some(client) = spawn_client("h2load", &["-n5000", "-c8", "-m32", "-N60", &url]) else { return };
        let report = wait_for_stdout(client);
        assert!(report.contains("5000 succeeded, 0 failed") && report.contains("5000 2xx"), "{report}");
        wait_until("every connection has closed", || group.metrics().connections == 0);
    }
);

#[cfg(feature = "tls")]
on_both_backends!(
    fn curl_negotiates_either_version_over_tls(backend: Backend) {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let group = build_group(backend, 1);
        let root = tempfile::NamedTempFile::new().unwrap();
        fs::write(&root, identity.cert.pem()).unwrap();
        let mut config = pki::Identity::from(identity).server_config();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let options = ringloop::Options::new().tls_server(config);
        let server = group.listen_http_with(ANY_PORT, options, Default::default(), build_router()).unwrap();
        let url = format!("https://{}/", server.local_addr());
        let root = root.path().to_str().unwrap();
        for version in ["1.1", "2"] {
            let flag = format!("--http{version}");
            let Some(get) = spawn_curl(&[&flag, "--cacert", root, "-w", " %{http_version}", &url]) else {
                return;
            };
            assert_eq!(wait_for_stdout(get), format!("hello {version}"));
        }
    }
);
