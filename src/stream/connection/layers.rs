//! Adding layers, replacing the handler, and applying the layer stack's results to the connection.

use super::Connection;
use crate::stream::buffers::Buffers;
use crate::stream::layer::Layer;
use crate::stream::layer_context::{InputEnd, LayerContext, LayerReport};
use crate::stream::layers::{DetachedLayer, Layers};
use crate::stream::lifecycle::{ConnPhase, NotifiedStage, SetupStage};
use crate::stream::output::OutputBuffer;
use crate::stream::reason::CloseReason;
use crate::stream::recv::{InputBuffer, InputState, PauseReasons, recycle_input};
use crate::stream::send::FinState;
use crate::stream::timeouts::Activity;

impl Connection {
    /// Earlier writes bypass `layer`. Unconsumed input is decoded by it.
    pub fn add_layer(&mut self, layer: Box<dyn Layer>, buffers: &mut Buffers) {
        self.end_message(buffers);
        self.layers.get_or_insert_default().push(layer);
        self.recv.set_paused(PauseReasons::UPGRADE, true);
        if self.has_socket() {
            self.start_layers(buffers);
        }
    }

    /// Whether a layer can still be added.
    pub fn may_add_layer(&self) -> bool {
        self.is_open()
            && self.accepts_writes()
            && matches!(self.recv.input_state(), InputState::Open | InputState::Eof)
    }

    pub(super) fn start_layers(&mut self, buffers: &mut Buffers) {
        self.setup = if self.has_layers() { SetupStage::Handshaking } else { SetupStage::Established };
        self.run_layers(buffers, Layers::start);
    }

    /// Restarts the callback sequence from `on_open`.
    pub fn on_new_handler(&mut self) {
        self.notified = NotifiedStage::None;
        self.recv.on_new_handler();
        self.send.on_new_handler();
        self.recv.set_paused(PauseReasons::UPGRADE, true);
    }

    /// Must be called outside callbacks, when the amount of unconsumed input is final.
    pub(super) fn end_upgrade(&mut self, buffers: &mut Buffers) {
        self.recv.set_paused(PauseReasons::UPGRADE, false);
        self.recv.reset_parser_state();
        self.run_layers(buffers, Layers::take_over_input);
    }

    /// Detaches the topmost layer of type `L`. No data passes through it until it is reattached.
    pub fn detach_layer<L: Layer>(&mut self, buffers: &mut Buffers) -> Option<DetachedLayer> {
        self.run_layers(buffers, Layers::detach::<L>)?
    }

    /// `output` is what the layer wrote while it was detached, or `None` after a panic.
    pub fn reattach_layer(
        &mut self,
        layer: DetachedLayer,
        output: Option<Box<OutputBuffer>>,
        buffers: &mut Buffers,
    ) {
        self.run_layers(buffers, |layers, cx| layers.reattach(layer, output, cx));
    }

    /// Runs `run` on the layer stack and applies its results. Every call into a layer goes through this function.
    #[inline]
    pub(super) fn run_layers<T>(
        &mut self,
        buffers: &mut Buffers,
        run: impl FnOnce(&mut Layers, &mut LayerContext<'_>) -> T,
    ) -> Option<T> {
        let layers = self.layers.as_deref_mut()?;
        if self.send.fin() != FinState::NotRequested
            && (self.phase >= ConnPhase::Lingering || self.send.has_sent_all())
        {
            layers.close_from(0, buffers);
        }
        let wire = self.send.wire_mut();
        let recv = &mut self.recv;
        let max_input = self.options.max_input;
        let mut cx = LayerContext { wire, recv, buffers, max_input, report: LayerReport::default() };
        let outcome = run(layers, &mut cx);
        let report = cx.report;
        self.recv.set_layers_pending(layers.has_undecoded_input() || layers.has_message());
        if self.setup == SetupStage::Handshaking && !layers.is_handshaking() {
            self.setup = SetupStage::Established;
        }
        if layers.is_empty() || !report.is_empty() {
            self.on_layers_report(report, buffers);
        }
        Some(outcome)
    }

    #[cold]
    fn on_layers_report(&mut self, report: LayerReport, buffers: &mut Buffers) {
        let LayerReport { input_end, failure, dropped, flushes, addresses } = report;
        if let Some(addresses) = addresses {
            self.cold_state_mut().addresses = Some(Box::new(addresses));
        }
        self.on_flushes_completed(flushes);
        let removed = self.layers.take_if(|layers| layers.is_empty());
        if removed.is_some() {
            self.recv.set_layers_pending(false);
        }
        match input_end.or_else(|| removed?.take_input_end()) {
            Some(InputEnd::Eof) => self.recv.on_end(InputState::Eof),
            Some(InputEnd::Failed(CloseReason::Truncated))
                if !self.is_open() || self.options.allows_truncation =>
            {
                self.recv.on_end(InputState::Eof)
            }
            Some(InputEnd::Failed(reason)) => {
                self.recv.on_end(InputState::Failed);
                self.record_reason(reason);
            }
            Some(InputEnd::Aborted) => self.recv.on_end(InputState::Failed),
            None => {}
        }
        if dropped > 0 {
            buffers.counters.undelivered_bytes.add(dropped);
            self.send.suppress_fin();
        }
        if let Some(reason) = failure {
            self.fail(reason);
        }
        self.record_activity(Activity::OTHER);
    }

    /// Decodes the layers' buffered input, and then `wire`.
    pub(super) fn decode(&mut self, wire: &[u8], buffers: &mut Buffers) {
        if !self.is_open() {
            self.discard_decoded_input(buffers);
        }
        self.run_layers(buffers, |layers, cx| layers.decode(wire, cx));
        self.check_output_limit(0, buffers);
    }

    pub(super) fn discard_decoded_input(&mut self, buffers: &mut Buffers) {
        if self.recv.buffered_len() > 0 || self.layers.as_ref().is_some_and(|layers| layers.has_message()) {
            self.on_input_discarded();
        }
        self.recv.discard(&mut buffers.inputs);
        if let Some(layers) = &mut self.layers {
            layers.discard_message(buffers);
        }
    }

    /// Completes an `ConnEvent::Message`. With `deliver_as_bytes`, the message is buffered for `on_data`.
    #[inline]
    pub fn on_message_delivered(
        &mut self,
        message: Box<InputBuffer>,
        deliver_as_bytes: bool,
        buffers: &mut Buffers,
    ) {
        if deliver_as_bytes {
            return self.recv.buffer_message(message, &mut buffers.inputs);
        }
        if let Some(drain) = self.drain_mut() {
            drain.on_consumed(message.bytes.len().max(1));
        }
        recycle_input(message, &mut buffers.inputs);
    }
}
