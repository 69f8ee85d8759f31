//! Tasks, timers, shutdown and metrics.

mod support;

mod event_loop {
    mod lifecycle;
    mod local_timers;
    mod metrics;
    mod queue_model;
    mod tasks;
    mod termination;
}
