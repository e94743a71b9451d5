//! The magnitudes of the roundings that an emulation applies.

/// The RMS of one rounding as a fraction of the unit roundoff: the root of the mean of 1 / (3m²) over significands m.
pub const RMS_TO_UNIT_ROUNDOFF_RATIO: f64 = 0.425;

/// √3: a uniform variable on ± this has a standard deviation of 1.
pub const UNIT_UNIFORM_BOUND: f64 = 1.732;

/// Fast exponentials, reciprocals and square roots are accurate to two or three bits fewer than f32's 24.
pub const FAST_F32_BIT_COUNT: u32 = 21;

/// The number of products that a tensor core sums before it rounds.
pub const TENSOR_CORE_TILE_SIZE: usize = 16;

/// The largest magnitude of a symmetric 8-bit value.
pub const INT8_MAX_LEVEL: f64 = 127.0;

/// The largest error of one 8-bit rounding, relative to the maximum of its block: half of a step.
pub const INT8_UNIT_ROUNDOFF: f64 = 0.5 / INT8_MAX_LEVEL;

/// A sample multiplies [`INT8_MAX_LEVEL`] by its grid scale, from 1 to 2, to this power: by at most 2^0.14 = 1.1. That moves
/// every value against the grid, and changes the noise by under a tenth.
pub const INT8_LEVEL_JITTER_EXPONENT: f64 = 0.14;

/// The scale of a quantized cache block follows its values, so a sample scales the values, by the same tenth.
pub const CACHE_JITTER_RANGE: std::ops::Range<f64> = 0.9..1.1;

/// Two experts are a near tie if their scores are within this many roundoffs of the scores' RMS. The scores end a segment
/// whose error is about four roundoffs, and a flip can be four standard deviations out.
pub const EXPERT_TIE_ROUNDOFF_COUNT: f64 = 16.0;

/// An engine derives each RoPE frequency from the previous one in f32, so their error averages one rounding for each of
/// half of a head's 32 pairs.
pub const ROPE_FREQUENCY_ROUNDOFF_COUNT: f64 = 16.0;
