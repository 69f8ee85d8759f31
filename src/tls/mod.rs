//! TLS as a layer, on rustls's unbuffered connections. Its buffered ones keep 4 KiB each while idle.

mod info;
mod layer;
#[cfg(not(ringloop_boundary))]
mod methods;
mod session;
mod sni;

pub use info::TlsInfo;
