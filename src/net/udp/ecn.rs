//! The ECN field of the IP header.

/// A datagram's explicit congestion notification, as in RFC 3168.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Ecn {
    /// The sender does not use ECN.
    #[default]
    NotEct = 0b00,
    /// The sender uses ECN, as L4S does.
    Ect1 = 0b01,
    /// The sender uses classic ECN.
    Ect0 = 0b10,
    /// A router on the path was congested.
    Ce = 0b11,
}

const MASK: u8 = 0b11;

impl Ecn {
    pub(super) fn from_traffic_class(traffic_class: u8) -> Self {
        [Self::NotEct, Self::Ect1, Self::Ect0, Self::Ce][usize::from(traffic_class & MASK)]
    }

    pub(super) fn mark(self, traffic_class: u8) -> u8 {
        traffic_class & !MASK | self as u8
    }
}
