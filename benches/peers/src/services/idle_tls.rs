//! The memory of an idle TLS connection.

use anyhow::Result;
use ringloop_load::round::RoundConfig;
use ringloop_load::tls;
use ringloop_load::workload::{LoadPattern, Workload};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;

use super::{Endpoints, measure_tls};
use crate::experiment::Experiment;
use crate::names::TOKIO_LEAN;
use crate::row::{MEMORY, Row, Target};
use crate::servers;

/// Subtracts the RSS at two connection counts, to exclude the process's fixed memory.
pub(super) fn idle_memory_experiment() -> Experiment {
    const BASE_CONNECTIONS: usize = 100;
    const EXTRA_CONNECTIONS: usize = 2000;
    let measure = |name: &str, config: &RoundConfig| {
        let idle =
            |connections| measure_tls(Workload::echo(LoadPattern::Idle, connections, 1024))(name, config);
        let base = idle(BASE_CONNECTIONS)?;
        let mut sample = idle(BASE_CONNECTIONS + EXTRA_CONNECTIONS)?;
        sample.resident_bytes =
            sample.resident_bytes.saturating_sub(base.resident_bytes) / EXTRA_CONNECTIONS as u64;
        Ok(sample)
    };
    let row = Row::new("RSS of an idle TLS connection that echoed 1 KiB", MEMORY, Target::Peer(0.5));
    Experiment::new("tls-idle", measure, [row.peers(&[TOKIO_LEAN])])
}

/// tokio-rustls with no buffer but rustls's own.
pub(super) fn serve_lean(endpoints: &Endpoints) -> Result<()> {
    let acceptor = TlsAcceptor::from(tls::build_self_signed_config()?);
    servers::tokio::serve(endpoints.address, |stream| {
        // Boxed, so that the handshake future does not enlarge the task.
        let handshake = Box::pin(acceptor.accept(stream));
        async {
            let mut stream = handshake.await?;
            loop {
                let data = stream.fill_buf().await?.to_vec();
                if data.is_empty() {
                    return Ok(());
                }
                stream.consume(data.len());
                stream.write_all(&data).await?;
                stream.flush().await?;
            }
        }
    })
}
