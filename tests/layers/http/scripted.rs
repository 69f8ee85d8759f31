//! An HTTP connection on the test loop, with the test as its client.

use std::cell::RefCell;
use std::future::{pending, ready};
use std::io;
use std::rc::Rc;

use axum::body::Body;
use axum::extract::Request;
use futures_util::{StreamExt, TryStreamExt, stream};
use ringloop::Options;
use ringloop::asynchronous::{Stream, spawn_local};
use ringloop::http::Http;
use ringloop::testing::{Peer, TestLoop};

use super::*;

pub const SECOND: Duration = Duration::from_secs(1);

pub struct ScriptedConnection {
    pub test: TestLoop,
    pub client: Peer,
    /// The result of `Http::serve`, once it has returned.
    pub serve_result: Rc<RefCell<Option<io::Result<()>>>>,
}

/// Returns a body that yields `event`, and then the result of `rest`.
fn build_event_body(rest: impl Future<Output = io::Result<&'static str>> + Send + 'static) -> Body {
    let rest = async {
        sleep(MILLISECOND).await;
        rest.await
    };
    Body::from_stream(stream::once(ready(Ok("event"))).chain(stream::once(rest)))
}

async fn count_bytes(request: Request) -> String {
    let chunks = request.into_body().into_data_stream();
    chunks.try_fold(0, async |sum, chunk| Ok(sum + chunk.len())).await.unwrap_or(0).to_string()
}

pub fn build_scripted_router() -> Router {
    build_router()
        .route("/poll", get(pending::<()>))
        .route("/events", axum::routing::any(async || build_event_body(pending())))
        .route("/fails", get(async || build_event_body(ready(Err(io::Error::other("on purpose"))))))
        .route("/panics", get(async || build_event_body(async { panic!("on purpose") })))
        .route("/large", get(async || vec![7; MIB]))
        .route("/count", post(count_bytes))
        .route(
            "/later",
            post(async |request| {
                sleep(HOUR).await;
                count_bytes(request).await
            }),
        )
}

impl ScriptedConnection {
    pub fn new() -> Self {
        Self::with(Options::new(), Http::new(), build_scripted_router())
    }

    pub fn with(options: Options, http: Http, router: Router) -> Self {
        let test = TestLoop::new().allow_panics();
        let serve_result = Rc::<RefCell<_>>::default();
        let result = serve_result.clone();
        let serve = async move {
            let stream = Stream::connect_with("client:1", options).await.unwrap();
            result.replace(Some(http.serve(stream, router).await));
        };
        spawn_local(serve).unwrap();
        test.settle();
        let client = test.dialled("client:1");
        client.accept();
        Self { test, client, serve_result }
    }

    pub fn ask(&self, request: impl AsRef<[u8]>) -> String {
        String::from_utf8_lossy(&self.client.ask(request)).into_owned()
    }

    pub fn is_open(&self) -> bool {
        self.serve_result.borrow().is_none() && !self.client.saw_eof() && !self.client.saw_reset()
    }

    /// Asserts that the connection closes between `seconds` and 9/8 of `seconds` from now.
    #[track_caller]
    pub fn assert_closes_after(&self, seconds: u32) {
        self.test.advance(seconds * SECOND - 10 * MILLISECOND);
        assert!(self.is_open(), "the connection closed early: {:?}", self.serve_result);
        self.test.advance(seconds * SECOND / 8 + 10 * MILLISECOND);
        assert!(!self.is_open());
    }

    #[track_caller]
    pub fn assert_was_reset(&self) {
        assert!(self.client.saw_reset() && !self.client.saw_eof());
    }

    #[track_caller]
    pub fn assert_closed_cleanly(&self) {
        assert!(self.client.saw_eof());
        assert!(matches!(*self.serve_result.borrow(), Some(Ok(()))), "{:?}", self.serve_result);
        self.client.close();
        assert!(!self.client.close_reason().unwrap().is_error());
    }
}
