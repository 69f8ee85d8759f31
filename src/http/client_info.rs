//! The client's credentials and TLS parameters, as request extensions.

#[cfg(feature = "tls")]
use std::sync::Arc;

use hyper::http::Extensions;

use crate::{ConnId, UnixCredentials};

pub(super) struct ClientInfo {
    #[cfg(feature = "tls")]
    conn: ConnId,
    credentials: Option<UnixCredentials>,
    #[cfg(feature = "tls")]
    tls: Option<Arc<crate::TlsInfo>>,
}

impl ClientInfo {
    pub fn new(conn: ConnId) -> Self {
        // A client with an IP address costs no system call.
        let credentials =
            conn.with(|conn| conn.peer_addr().err().and_then(|_| conn.peer_credentials().ok())).flatten();
        Self {
            #[cfg(feature = "tls")]
            conn,
            credentials,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    pub fn insert_into(&mut self, extensions: &mut Extensions) {
        if let Some(credentials) = self.credentials {
            extensions.insert(credentials);
        }
        #[cfg(feature = "tls")]
        {
            // A request in early data comes before the handshake has ended.
            self.tls = self.tls.take().or_else(|| self.conn.with(|conn| conn.tls_info())?.map(Arc::new));
            if let Some(tls) = &self.tls {
                extensions.insert(tls.clone());
            }
        }
    }
}
