//! The two sides of a comparison, and what else it reads.

use std::ops::{Index, IndexMut};

use serde::Serialize;
use strum::Display;

use crate::graph::{Graph, Model};
use crate::numerics::tolerance::diff::FixedTolerance;
use crate::trace::{Selection, Trace};

/// It indexes an array of the candidate's value and the reference's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Side {
    Candidate,
    Reference,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Candidate, Self::Reference];

    pub fn get_opposite(self) -> Self {
        if self == Self::Candidate { Self::Reference } else { Self::Candidate }
    }
}

impl<T> Index<Side> for [T; 2] {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        &self[side as usize]
    }
}

impl<T> IndexMut<Side> for [T; 2] {
    fn index_mut(&mut self, side: Side) -> &mut T {
        &mut self[side as usize]
    }
}

#[derive(Clone, Copy)]
pub struct ComparisonInput<'a> {
    /// The candidate and the reference.
    pub sides: [SideInput<'a>; 2],
    pub model: Option<&'a Model>,
    /// The part of the traces to compare. On-request stages are compared wherever they were recorded.
    pub selection: &'a Selection,
    /// It replaces the replay and the diff thresholds.
    pub fixed_tolerance: Option<FixedTolerance>,
}

#[derive(Clone, Copy)]
pub struct SideInput<'a> {
    pub trace: &'a Trace,
    /// Whether this is a built-in engine or llama.cpp, run for this comparison on tokens that it did not choose.
    pub is_live: bool,
    /// A second run on the same tokens, recorded only where that leaves kernel fusion on.
    pub fused_trace: Option<&'a Trace>,
}

impl<'a> SideInput<'a> {
    pub fn from_stored_trace(trace: &'a Trace) -> Self {
        Self { trace, is_live: false, fused_trace: None }
    }
}

impl<'a> ComparisonInput<'a> {
    pub(super) fn get_traces(&self) -> [&'a Trace; 2] {
        self.sides.map(|side| side.trace)
    }

    pub(super) fn get_graph(&self) -> Option<&'a Graph> {
        self.model?.get_graph().ok()
    }
}
