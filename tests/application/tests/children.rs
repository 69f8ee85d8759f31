//! A separate test binary, since any other tokio runtime in the process would reap the child.

use std::path::Path;
use std::time::{Duration, Instant};

use ringloop::asynchronous::sleep;
use ringloop::{Backend, EventLoop};

#[test]
fn a_dropped_child_is_reaped_without_other_tokio_activity() {
    for backend in [Backend::Auto, Backend::Epoll] {
        let mut event_loop = EventLoop::builder().backend(backend).build_local().unwrap();
        let reaped = event_loop.block_on(async {
            // It has no pipes, whose events would wake tokio, and it outlives its handle.
            let id = tokio::process::Command::new("sleep").arg("0.2").spawn().unwrap().id().unwrap();
            let entry = format!("/proc/{id}");
            let start_time = Instant::now();
            while Path::new(&entry).exists() {
                assert!(start_time.elapsed() < Duration::from_secs(30), "the child is still a zombie");
                sleep(Duration::from_millis(10)).await;
            }
        });
        reaped.unwrap();
    }
}
