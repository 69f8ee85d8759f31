//! Builds rings with the features that the probe detected.

use std::{io, thread};

use super::probe;
use super::queues::{Queues, RingFeatures};
use super::selector::Ring;
use super::setup_error::SetupError;
use crate::clock::Clock;
use crate::error::Error;
use crate::selector::Context;

/// The name of each feature, and whether it is in use.
type FeatureList = Vec<(&'static str, bool)>;

/// Builds one ring for each context, disabled until its own thread starts it.
pub(crate) fn build(buffer_count: u16, contexts: &[Context]) -> Result<(FeatureList, Vec<Ring>), Error> {
    let probe_context = Context::new(Clock::monotonic())?;
    // Dropping a ring causes a spurious `EINTR` on the thread that created it, so create them on a temporary
    // thread.
    let built = thread::scope(|scope| {
        let builder = thread::Builder::new().name("ringloop-trial".into());
        let build = || build_rings(buffer_count, probe::detect_features(&probe_context)?, contexts);
        builder.spawn_scoped(scope, build).map(|thread| thread.join())
    });
    let built = built.map_err(|error| Error::io("start a thread to probe io_uring", error))?;
    Ok(built
        .unwrap_or_else(|_| Err(SetupError("the feature probe", io::Error::other("its thread panicked"))))?)
}

fn build_rings(
    mut buffer_count: u16,
    supported: RingFeatures,
    contexts: &[Context],
) -> Result<(FeatureList, Vec<Ring>), SetupError> {
    // Where ring memory counts against the memlock limit, smaller rings may still fit.
    let queues: Vec<_> = loop {
        match contexts
            .iter()
            .map(|context| Queues::new(buffer_count, supported, context.counters.clone()))
            .collect()
        {
            Err(SetupError(_, error)) if error.kind() == io::ErrorKind::OutOfMemory && buffer_count > 32 => {
                buffer_count /= 2
            }
            queues => break queues?,
        }
    };
    let features = vec![
        ("single issuer with deferred task work", true),
        ("multishot receive", supported.multishot_recv),
        ("provided buffer ring", true),
        ("no submission array", supported.no_sq_array),
        ("sleep without iowait", queues.iter().all(Queues::has_no_iowait)),
        ("byte limit on multishot receive", supported.multishot_byte_limit),
    ];
    let rings = queues.into_iter().zip(contexts).map(|(queues, context)| Ring::new(queues, context.clone()));
    Ok((features, rings.collect::<Result<_, _>>()?))
}
