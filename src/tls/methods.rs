//! The methods that TLS adds to [`Options`] and [`Conn`].

use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ServerConfig};

use super::info::TlsInfo;
use super::layer::{TlsFactory, TlsLayer};
use crate::{Conn, Error, Options};

/// These run an unmodified [`Handler`](crate::Handler) over TLS. `on_open` is called after the handshake,
/// and all writes to the connection are encrypted. Each method adds a [layer](Options::layer), or replaces a
/// previously set TLS layer.
impl Options {
    /// Enables server-side TLS. ALPN, SNI and client certificates are set in `config`.
    pub fn tls_server(self, config: impl Into<Arc<ServerConfig>>) -> Self {
        self.layer(TlsFactory::Server(config.into())).replace_earlier_layer()
    }

    /// Enables client-side TLS. `server_name` is sent with SNI, and the certificate is verified against it.
    pub fn tls_client(self, config: impl Into<Arc<ClientConfig>>, server_name: ServerName<'static>) -> Self {
        self.layer(TlsFactory::Client(config.into(), server_name)).replace_earlier_layer()
    }
}

impl Conn<'_> {
    /// Starts server-side TLS on an open connection, for example after STARTTLS or protocol detection. It
    /// calls [`add_layer`](Self::add_layer), so any unconsumed input must be TLS.
    ///
    /// # Errors
    /// As for `add_layer`.
    pub fn start_tls(&mut self, config: impl Into<Arc<ServerConfig>>) -> Result<(), Error> {
        self.add_layer(TlsFactory::Server(config.into()))
    }

    /// [`start_tls`](Self::start_tls) for the client side.
    ///
    /// # Errors
    /// As for [`add_layer`](Self::add_layer).
    pub fn start_tls_client(
        &mut self,
        config: impl Into<Arc<ClientConfig>>,
        server_name: ServerName<'static>,
    ) -> Result<(), Error> {
        self.add_layer(TlsFactory::Client(config.into(), server_name))
    }

    /// The negotiated TLS parameters, or `None` if no handshake has completed or TLS has failed.
    pub fn tls_info(&self) -> Option<TlsInfo> {
        self.with_layer(|tls: &mut TlsLayer, _| tls.info())?
    }
}
