//! Activation functions, and their gated forms.

use serde::Serialize;

use super::KernelRounding;
use super::elementwise::map_pairs;
use crate::numerics::{Matrix, Real};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activation {
    Silu,
    /// The tanh form, which is within 5e-4 of the erf form.
    Gelu,
    /// `x × sigmoid(1.702 x)`.
    QuickGelu,
    Relu,
    Sigmoid,
    Identity,
}

/// Returns `x × sigmoid(gate)`.
#[inline(always)]
fn multiply_by_sigmoid<T: Real>(x: T, gate: T) -> T {
    x / (T::one() + (-gate).compute_exp())
}

/// Returns `activation(input)`, multiplied by `up` in a gated feed-forward block.
pub fn apply_activation<T: Real>(
    activation: Activation,
    input: &Matrix<T>,
    up: Option<&Matrix<T>>,
    rounding: &dyn KernelRounding<T>,
) -> Matrix<T> {
    let gelu_scale = T::from_f64((8.0 / std::f64::consts::PI).sqrt());
    let mut output = match activation {
        Activation::Silu => map_pairs(input, input, |x, _| multiply_by_sigmoid(x, x)),
        Activation::Gelu => {
            map_pairs(input, input, |x, _| multiply_by_sigmoid(x, gelu_scale * (x + T::from_f64(0.044715) * x * x * x)))
        }
        Activation::QuickGelu => map_pairs(input, input, |x, _| multiply_by_sigmoid(x, T::from_f64(1.702) * x)),
        Activation::Relu => map_pairs(input, input, |x, _| x.max(T::zero())),
        Activation::Sigmoid => map_pairs(input, input, |x, _| multiply_by_sigmoid(T::one(), x)),
        Activation::Identity => input.clone(),
    };
    let Some(up) = up else { return output };
    rounding.round_intermediates(&mut output.values);
    map_pairs(&output, up, |gate, up| gate * up)
}
