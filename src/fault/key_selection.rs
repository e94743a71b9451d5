//! Faults in which keys a query attends to.

use serde::Serialize;

use super::CallBoundaries;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeySelectionFault {
    /// Every key of the query's forward call, including later positions.
    NoCausalMask,
    /// The causal mask ends this many positions after the query's.
    MaskOffset(isize),
    /// The causal mask counts from the start of the forward call, as if the cache were empty.
    MaskIgnoresCache,
    /// Only this many leading keys.
    KeyLimit(usize),
    /// Only complete tiles of this many keys, once there is one.
    PartialTileDropped(usize),
    /// Only the keys of the query's forward call.
    HistoryIgnored,
    /// Zeros for the keys and values of earlier forward calls.
    HistoryZeroed,
    /// Calls after the first write to the wrong cache slots, and attention reads the correct slots.
    WrongCacheSlot { slot: CacheSlot, is_decode_only: bool },
}

/// Where a forward call writes its keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CacheSlot {
    Offset(isize),
    FromZero,
    NotWritten,
}

impl KeySelectionFault {
    /// Lists, for each cache slot that the query at `position` attends to, the position whose key and value it contains,
    /// or `None` if it contains zeros. The sliding window starts at `first_slot`.
    pub fn list_attended_keys(self, position: usize, calls: CallBoundaries, first_slot: usize) -> Vec<Option<usize>> {
        let call = calls.find_call(position);
        let key_count = position + 1;
        let keys = match self {
            Self::NoCausalMask => 0..call.end,
            Self::MaskOffset(offset) => 0..key_count.saturating_add_signed(offset).clamp(1, call.end),
            Self::MaskIgnoresCache => 0..key_count - call.start,
            Self::KeyLimit(limit) => 0..key_count.min(limit),
            Self::PartialTileDropped(tile_size) if key_count < tile_size => 0..key_count,
            Self::PartialTileDropped(tile_size) => 0..key_count - key_count % tile_size,
            Self::HistoryIgnored => call.start..key_count,
            Self::HistoryZeroed => {
                return (first_slot..key_count).map(|key| call.contains(&key).then_some(key)).collect();
            }
            Self::WrongCacheSlot { slot, is_decode_only } => {
                let mut cache = vec![None; key_count];
                for key in 0..call.end {
                    let writing_call = calls.find_call(key);
                    let slot_index = match slot {
                        _ if writing_call.start == 0 || (is_decode_only && writing_call.len() > 1) => key,
                        CacheSlot::Offset(offset) => key.saturating_add_signed(offset),
                        CacheSlot::FromZero => key - writing_call.start,
                        CacheSlot::NotWritten => continue,
                    };
                    if let Some(entry) = cache.get_mut(slot_index) {
                        *entry = Some(key);
                    }
                }
                return cache.split_off(first_slot);
            }
        };
        keys.filter(|&key| key >= first_slot).map(Some).collect()
    }
}
