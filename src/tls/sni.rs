//! Reads the server name (SNI) from a ClientHello.

use rustls::server::Acceptor;

use crate::LayerError;

/// Extracts the SNI name. An unbuffered connection does not expose it, so an `Acceptor` parses the
/// ClientHello a second time.
pub(super) enum SniReader {
    Pending(Option<Box<Acceptor>>),
    Parsed(Option<Box<str>>),
}

impl SniReader {
    pub(super) fn read(&mut self, mut ciphertext: &[u8]) -> Result<(), LayerError> {
        while let (Self::Pending(acceptor), [_, ..]) = (&mut *self, ciphertext) {
            let acceptor = acceptor.get_or_insert_default();
            acceptor.read_tls(&mut ciphertext)?;
            match acceptor.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => {
                    *self = Self::Parsed(accepted.client_hello().server_name().map(Box::from))
                }
                Err((error, _)) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
