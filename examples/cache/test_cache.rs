//! The handler on a test loop, for `tests.rs` and `fuzz.rs`.

use std::sync::Arc;

use ringloop::testing::{Peer, TestLoop};

use super::client::Client;
use super::store::Store;

#[derive(Default)]
pub struct TestCache {
    pub test: TestLoop,
    pub store: Arc<Store>,
}

impl TestCache {
    pub fn connect_client(&self) -> Peer {
        self.test.accept_with(Client::options(), Client::new(self.store.clone()))
    }
}

/// Asserts that sending `chunks` as separate reads gives the same replies as one read.
pub fn assert_split_invariant(chunks: &[&[u8]]) {
    let [whole, split] = [&[&chunks.concat()[..]], chunks].map(|chunks| {
        let cache = TestCache::default();
        let client = cache.connect_client();
        chunks.iter().for_each(|chunk| client.send(chunk));
        client.read()
    });
    // A malformed command may not be reparsed until its declared length arrives, so its error can be missing.
    let missing_suffix = whole.strip_prefix(&split[..]);
    let is_same =
        missing_suffix.is_some_and(|rest| rest.is_empty() || rest.starts_with(b"-ERR Protocol error"));
    assert!(is_same, "{chunks:?} got {split:?}, and in one read {whole:?}");
}
