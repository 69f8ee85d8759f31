//! A handler that records its callbacks.

use std::sync::{Arc, Mutex, MutexGuard};

use ringloop::{CloseReason, Conn, ConnId, Handler, Idle, IdleKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Open,
    /// One call of `on_data`, or several consecutive calls.
    Data,
    Eof,
    Writable(bool),
    /// `Idle::kind` and `Idle::first`.
    IdleTimeout(IdleKind, bool),
    /// The value of `CloseReason::name`.
    Closed(&'static str),
    /// Recorded by a test's own closure.
    Marker(&'static str),
}

#[derive(Default)]
pub struct CallbackRecord {
    pub id: Option<ConnId>,
    pub events: Vec<Event>,
    /// The length of `data` in each call of `on_data`.
    pub data_lengths: Vec<usize>,
    pub consumed: Vec<u8>,
    pub unconsumed_at_eof: Vec<u8>,
    pub reason: Option<CloseReason>,
}

type DataHook = dyn Fn(&mut Conn<'_>, &[u8]) -> usize + Send + Sync;
type Hook = dyn Fn(&mut Conn<'_>) + Send + Sync;

/// Clones share one record. By default it consumes everything and writes nothing.
#[derive(Clone, Default)]
pub struct RecordingHandler {
    record: Arc<Mutex<CallbackRecord>>,
    data_hook: Option<Arc<DataHook>>,
    hooks: Vec<(Event, Arc<Hook>)>,
    keeps_open_on_eof: bool,
}

impl RecordingHandler {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn with_data_hook(hook: impl Fn(&mut Conn<'_>, &[u8]) -> usize + Send + Sync + 'static) -> Self {
        Self { data_hook: Some(Arc::new(hook)), ..Self::default() }
    }

    pub fn echo() -> Self {
        Self::with_data_hook(|conn, data| {
            conn.write(data);
            data.len()
        })
    }

    pub fn on(mut self, event: Event, hook: impl Fn(&mut Conn<'_>) + Send + Sync + 'static) -> Self {
        self.hooks.push((event, Arc::new(hook)));
        self
    }

    /// Does not call `finish` in `on_eof`.
    pub fn keep_open_on_eof(self) -> Self {
        Self { keeps_open_on_eof: true, ..self }
    }

    pub fn record(&self) -> MutexGuard<'_, CallbackRecord> {
        self.record.lock().unwrap()
    }

    pub fn events(&self) -> Vec<Event> {
        self.record().events.clone()
    }

    pub fn count(&self, event: Event) -> usize {
        self.record().events.iter().filter(|&&recorded| recorded == event).count()
    }

    pub fn consumed(&self) -> Vec<u8> {
        self.record().consumed.clone()
    }

    pub fn record_marker(&self, text: &'static str) {
        self.record().events.push(Event::Marker(text));
    }

    #[track_caller]
    pub fn id(&self) -> ConnId {
        self.record().id.expect("the connection has not opened")
    }

    #[track_caller]
    pub fn with<T>(&self, action: impl FnOnce(&mut Conn<'_>) -> T) -> T {
        self.id().with(action).expect("the connection has closed")
    }

    fn record_event(&self, conn: &mut Conn<'_>, event: Event) {
        self.record().events.push(event);
        self.hooks.iter().filter(|(trigger, _)| *trigger == event).for_each(|(_, hook)| hook(conn));
    }
}

impl Handler for RecordingHandler {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.record().id = Some(conn.id());
        self.record_event(conn, Event::Open);
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        if self.record().events.last() != Some(&Event::Data) {
            self.record_event(conn, Event::Data);
        }
        self.record().data_lengths.push(data.len());
        let consumed = self.data_hook.as_ref().map_or(data.len(), |hook| hook(conn, data));
        self.record().consumed.extend(data.get(..consumed).unwrap_or_default());
        consumed
    }

    fn on_eof(&mut self, conn: &mut Conn<'_>, unconsumed: &[u8]) {
        self.record().unconsumed_at_eof = unconsumed.to_vec();
        self.record_event(conn, Event::Eof);
        if !self.keeps_open_on_eof {
            conn.finish();
        }
    }

    fn on_writability(&mut self, conn: &mut Conn<'_>, writable: bool) {
        self.record_event(conn, Event::Writable(writable));
    }

    fn on_idle(&mut self, conn: &mut Conn<'_>, idle: Idle) {
        self.record_event(conn, Event::IdleTimeout(idle.kind, idle.first));
    }

    fn on_close(&mut self, conn: &mut Conn<'_>, reason: CloseReason) {
        self.record_event(conn, Event::Closed(reason.name()));
        self.record().reason = Some(reason);
    }
}
