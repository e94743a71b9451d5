//! Fits the free parameter of a fault kind.

use anyhow::Result;

use super::evaluator::{HypothesisEvaluator, HypothesisResult};
use crate::fault::{Fault, FaultKind};
use crate::numerics::tolerance::hypothesis::{
    MAX_FIT_LOSS_RATIO, MAX_FITTED_RESIDUAL_RATIO, MAX_ROUND_DIGIT_COUNT, MAX_ROUND_PARAMETER_LOSS_RATIO,
};

/// The secant method doubles its correct digits about every other step, so a fit that needs more does not converge.
const MAX_ITERATION_COUNT: usize = 10;
/// The first step for a ratio or a factor: 2%.
const RELATIVE_INITIAL_STEP: f64 = 0.02;
/// The longest step in a logarithm: a factor of e.
const MAX_LOG_STEP: f64 = 1.0;

/// The coordinate in which a parameter is fitted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ParameterScale {
    /// The logarithm of a positive parameter.
    Logarithmic,
    /// The parameter itself, which should be 1, and may have either sign.
    Factor,
    /// The parameter itself, whose changes are absolute.
    Offset,
}

/// A fault kind with one free parameter.
pub struct ParametricFault {
    create_kind: fn(f64) -> FaultKind,
    correct_value: f64,
    /// Other values to start the fit from.
    initial_values: Vec<f64>,
    scale: ParameterScale,
    /// In the fitted coordinate, as is `min_change`.
    initial_step: f64,
    /// A fit that is no further than this from the correct value is no fault.
    min_change: f64,
}

/// A result at a value of the fitted coordinate.
struct FitPoint {
    coordinate: f64,
    loss: f64,
    result: HypothesisResult,
}

impl ParametricFault {
    pub fn new_logarithmic(
        create_kind: fn(f64) -> FaultKind,
        correct_value: f64,
        initial_values: &[f64],
        min_change: f64,
    ) -> Self {
        let scale = ParameterScale::Logarithmic;
        Self {
            scale,
            ..Self::new_offset(create_kind, correct_value, initial_values, RELATIVE_INITIAL_STEP, min_change)
        }
    }

    pub fn new_factor(create_kind: fn(f64) -> FaultKind, min_change: f64) -> Self {
        Self { scale: ParameterScale::Factor, ..Self::new_logarithmic(create_kind, 1.0, &[], min_change) }
    }

    pub fn new_offset(
        create_kind: fn(f64) -> FaultKind,
        correct_value: f64,
        initial_values: &[f64],
        initial_step: f64,
        min_change: f64,
    ) -> Self {
        let initial_values = initial_values.into();
        Self { create_kind, correct_value, initial_values, scale: ParameterScale::Offset, initial_step, min_change }
    }

    /// Returns the fault kind one initial step from the correct value.
    pub fn create_example(&self) -> FaultKind {
        (self.create_kind)(self.to_value(self.to_coordinate(self.correct_value) + self.initial_step))
    }

    fn to_coordinate(&self, value: f64) -> f64 {
        if self.scale == ParameterScale::Logarithmic { value.ln() } else { value }
    }

    fn to_value(&self, coordinate: f64) -> f64 {
        if self.scale == ParameterScale::Logarithmic { coordinate.exp() } else { coordinate }
    }

    /// Returns the best fit to the even rows, in the nodes and scope of `template`, by Gauss-Newton steps along secants.
    /// Returns `None` if that is the correct value, or hardly reduces the error.
    pub fn fit_parameter(&self, evaluator: &HypothesisEvaluator, template: &Fault) -> Result<Option<HypothesisResult>> {
        let correct = self.to_coordinate(self.correct_value);
        let create_point = |coordinate, result| FitPoint { coordinate, loss: evaluator.compute_loss(&result), result };
        let evaluate_at = |coordinate: f64| {
            let kind = (self.create_kind)(self.to_value(coordinate));
            let mut result = evaluator.evaluate_fault(Fault { kind, ..template.clone() })?;
            result.relative_change = (self.scale != ParameterScale::Offset).then(|| (coordinate - correct).abs());
            anyhow::Ok(create_point(coordinate, result))
        };
        let baseline = HypothesisResult {
            fault: template.clone(),
            values: evaluator.baseline.clone(),
            residual_ratios: vec![1.0; evaluator.positions.len()],
            relative_change: None,
        };
        let mut best = create_point(correct, baseline);
        for &value in &self.initial_values {
            let point = evaluate_at(self.to_coordinate(value))?;
            if point.loss < best.loss {
                best = point;
            }
        }
        let mut other = evaluate_at(best.coordinate + self.initial_step)?;
        for _ in 0..MAX_ITERATION_COUNT {
            if other.loss < best.loss {
                std::mem::swap(&mut best, &mut other);
            }
            let secant = [&other.result.values, &best.result.values];
            let projection = evaluator.compute_inner_product(secant, [&evaluator.observed, &best.result.values]);
            let secant_count = projection / evaluator.compute_inner_product(secant, secant);
            let predicted_loss_ratio = 1.0 - secant_count * projection / best.loss;
            if !secant_count.is_finite() || predicted_loss_ratio > MAX_FIT_LOSS_RATIO {
                break;
            }
            let mut step = secant_count * (other.coordinate - best.coordinate);
            if self.scale == ParameterScale::Logarithmic {
                step = step.clamp(-MAX_LOG_STEP, MAX_LOG_STEP);
            }
            other = evaluate_at(best.coordinate + step)?;
        }
        if other.loss < best.loss {
            best = other;
        }
        if (best.coordinate - correct).abs() <= self.min_change
            || best.result.compute_mean_residual() > MAX_FITTED_RESIDUAL_RATIO
        {
            return Ok(None);
        }
        for decimal_count in 0..MAX_ROUND_DIGIT_COUNT {
            let round_value = format!("{:.decimal_count$e}", self.to_value(best.coordinate)).parse()?;
            let point = evaluate_at(self.to_coordinate(round_value))?;
            if point.coordinate != correct && point.loss <= MAX_ROUND_PARAMETER_LOSS_RATIO * best.loss {
                return Ok(Some(point.result));
            }
        }
        Ok(Some(best.result))
    }
}
