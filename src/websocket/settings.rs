//! The settings shared by all connections of one `WebSocket` factory.

use std::sync::Arc;

use super::head::ExtraHeaders;

#[derive(Clone, Debug, Default)]
pub struct HandshakeSettings {
    /// In order of preference.
    pub protocols: Vec<Arc<str>>,
    pub headers: ExtraHeaders,
}
