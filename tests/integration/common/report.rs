//! Accessors for the JSON report.

use serde_json::Value;

#[track_caller]
pub fn get_checkpoint<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checkpoints"].as_array().unwrap().iter().find(|entry| entry["checkpoint"] == name).expect(name)
}

/// Returns the checkpoint and the position of the first divergence.
#[track_caller]
pub fn get_location(report: &Value) -> (&str, u64) {
    let divergence = &report["first_divergence"];
    (divergence["checkpoint"].as_str().unwrap(), divergence["position"].as_u64().unwrap())
}

/// Returns the cause id and the side of the first divergence.
#[track_caller]
pub fn get_cause(report: &Value) -> (&str, &str) {
    let divergence = &report["first_divergence"];
    (divergence["cause"]["id"].as_str().unwrap(), divergence["side"].as_str().unwrap())
}

/// Returns the explanation of the first divergence, as data.
pub fn get_cause_details(report: &Value) -> &Value {
    &report["first_divergence"]["cause"]["details"]
}

#[track_caller]
pub fn count_divergences(report: &Value) -> usize {
    report["divergences"].as_array().unwrap().len()
}

/// Returns the largest `relative_l2` of any checkpoint.
pub fn get_max_relative_l2(report: &Value) -> f64 {
    let checkpoints = report["checkpoints"].as_array().unwrap();
    checkpoints.iter().map(|entry| entry["relative_l2"].as_f64().unwrap()).fold(0.0, f64::max)
}

/// Asserts that every checkpoint has the status `ok`, and returns the checkpoint count.
#[track_caller]
pub fn assert_all_ok(report: &Value) -> usize {
    let checkpoints = report["checkpoints"].as_array().unwrap();
    assert_eq!(checkpoints.iter().find(|entry| entry["status"] != "ok"), None);
    checkpoints.len()
}

/// Returns the ids in `details[list_name]`, which is `warnings`, `notes` or `not_exercised`.
#[track_caller]
pub fn list_diagnostic_ids<'a>(report: &'a Value, list_name: &str) -> Vec<&'a str> {
    report["details"][list_name].as_array().unwrap().iter().map(|entry| entry["id"].as_str().unwrap()).collect()
}

/// Asserts that `details[list_name]` has an element equal to `expected`.
#[track_caller]
pub fn assert_diagnostic(report: &Value, list_name: &str, expected: Value) {
    let diagnostics = &report["details"][list_name];
    assert!(diagnostics.as_array().unwrap().contains(&expected), "expected {expected} in {list_name}: {diagnostics}");
}

/// Asserts that the first divergence is explained by a fault of `kind`, whose parameter rounds to `expected` at three
/// significant digits.
#[track_caller]
pub fn assert_fitted_parameter(report: &Value, kind: &str, expected: f64) {
    let details = get_cause_details(report);
    assert_eq!([&details["type"], &details["fault"]["kind"]], ["hypothesis", kind]);
    assert_eq!(format!("{:.2e}", details["fault"]["value"].as_f64().unwrap()), format!("{expected:.2e}"), "{details}");
}
