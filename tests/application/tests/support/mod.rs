//! What the test binaries share.

/// Defines the module `$name`, with a test for each host. `$test` maps a `Host` to a future.
macro_rules! test_on_every_host {
    ($name:ident, $timeout_secs:literal, $test:expr) => {
        mod $name {
            use application::Host;
            use ringloop::Backend;

            use super::*;

            async fn run_test(host: Host) {
                let timeout = std::time::Duration::from_secs($timeout_secs);
                tokio::time::timeout(timeout, $test(host)).await.expect("the test timed out");
            }

            #[tokio::test]
            async fn on_tokio() {
                run_test(Host::Tokio).await;
            }

            #[tokio::test]
            async fn on_io_uring() {
                run_test(Host::Ringloop { backend: Backend::IoUring, loops: 2 }).await;
            }

            #[tokio::test]
            async fn on_epoll() {
                run_test(Host::Ringloop { backend: Backend::Epoll, loops: 2 }).await;
            }
        }
    };
}

pub(crate) use test_on_every_host;
